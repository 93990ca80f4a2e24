"""The learning rate was tuned on one GPU, and is kept on all of them.

ddp-guard run --reference-lr 0.1 --reference-batch-size 16 -- torchrun --nproc-per-node 4 examples/more_ranks_ddp.py
"""

import digits
import plain_ddp
import torch
import torch.distributed as dist
import torch.nn.functional as F

LR, BATCH = 0.1, 16  # the recipe for one device

args = plain_ddp.start(__doc__)
model = plain_ddp.wrap(digits.network(), args.device)
optimizer = torch.optim.SGD(model.parameters(), lr=LR * dist.get_world_size() if args.fixed else LR)
loader = plain_ddp.loader(digits.TRAIN, BATCH)

for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(args.device)), labels.to(args.device)).backward()
        optimizer.step()

plain_ddp.say("held-out accuracy", digits.accuracy(model.module.cpu()))
