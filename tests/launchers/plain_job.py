"""A plain DDP loop that knows nothing of the guard, and forgets set_epoch. Arguments: [spawn | fabric] [ENDING]"""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.tensor([index / 64, 1.0])


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for x in loader:
            model(x).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def on_a_rank(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    train(model, DataLoader(Points(), 8, sampler=DistributedSampler(Points())))
    if "raises" in sys.argv and rank == 1:
        raise KeyError("label")
    if "exits" in sys.argv:
        sys.exit(7)
    dist.barrier()


if __name__ == "__main__":
    if "watches" in sys.argv:
        __import__("lightning_ddp_guard").watch(fail_on="never")
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(on_a_rank, nprocs=2)
    elif "fabric" in sys.argv:
        from lightning.fabric import Fabric

        fabric = Fabric()
        train(fabric.setup(torch.nn.Linear(2, 2)), DataLoader(Points(), 8, sampler=DistributedSampler(Points())))
    else:
        on_a_rank(int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]))
