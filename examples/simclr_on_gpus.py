"""SimCLR on digits, for torchrun, GPUs and 800 epochs. It never calls set_epoch, and each rank has its own negatives.

ddp-guard check --world-size 8 examples/simclr_on_gpus.py
"""

import argparse
import os

import digits
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ddp_guard as guard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fixed", action="store_true", help="without the faults")
args = parser.parse_args()

dist.init_process_group("nccl")
torch.cuda.set_device(gpu := int(os.environ["LOCAL_RANK"]))
model = torch.nn.parallel.DistributedDataParallel(digits.network(32).cuda(), device_ids=[gpu])
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
loader = DataLoader(digits.TRAIN, 16, sampler=DistributedSampler(digits.TRAIN), pin_memory=True)

for epoch in range(800):
    if args.fixed:
        loader.sampler.set_epoch(epoch)
    for images, _ in loader:
        views = images.cuda(non_blocking=True)[:, None] + 0.1 * torch.randn(len(images), 2, 64, device="cuda")
        with torch.autocast("cuda"):
            features = F.normalize(model(views), dim=-1)
            left, right = (guard.gather(features) if args.fixed else features).unbind(1)
            loss = F.cross_entropy(left @ right.T / 0.2, torch.arange(len(left), device="cuda"))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), "simclr.pt")
