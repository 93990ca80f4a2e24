"""BatchNorm on a few samples a rank, which are the same few in every epoch, since nothing calls set_epoch.

ddp-guard run -- torchrun --nproc-per-node 4 examples/small_batchnorm_ddp.py
"""

import digits
import plain_ddp
import torch
import torch.distributed as dist
import torch.nn.functional as F

import lightning_ddp_guard as guard

GLOBAL_BATCH = 16

args = plain_ddp.start(__doc__)
network = digits.network(batchnorm=True)
model = plain_ddp.wrap(guard.SyncBatchNorm.convert_sync_batchnorm(network) if args.fixed else network, args.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = plain_ddp.loader(digits.TRAIN, GLOBAL_BATCH // dist.get_world_size())

for epoch in range(args.epochs):
    if args.fixed:
        loader.sampler.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(args.device)), labels.to(args.device)).backward()
        optimizer.step()

plain_ddp.say("held-out accuracy", digits.accuracy(model.module.cpu()))
