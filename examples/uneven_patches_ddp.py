"""Frames with different numbers of patches, a few to each backward pass. All passes skip DDP's all-reduce.

ddp-guard run -- torchrun --nproc-per-node 4 examples/uneven_patches_ddp.py
"""

import itertools
from contextlib import nullcontext

import digits
import plain_ddp
import torch
import torch.distributed as dist
import torch.nn.functional as F

FRAMES_A_STEP, PATCHES_A_PASS, MEAN_PATCHES = 8, 8, 8

args = plain_ddp.start(__doc__)
model = plain_ddp.wrap(digits.network(), args.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
sizes = list(itertools.islice(itertools.cycle((1, 3, 13, 15)), 160))
frames = list(zip(*(tensor.split(sizes) for tensor in digits.TRAIN.tensors)))
loader = plain_ddp.loader(frames, FRAMES_A_STEP // dist.get_world_size(), collate_fn=list)

for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        passes = list(zip(*(torch.cat(column).to(args.device).split(PATCHES_A_PASS) for column in zip(*batch))))
        optimizer.zero_grad()
        for number, (images, labels) in enumerate(passes, 1):
            with nullcontext() if args.fixed and number == len(passes) else model.no_sync():
                loss = F.cross_entropy(model(images), labels, reduction="sum")
                (loss / MEAN_PATCHES / len(batch)).backward()
        optimizer.step()

plain_ddp.say("held-out accuracy", digits.accuracy(model.module.cpu()))
