"""What the plain DDP examples share. They are written for torchrun and GPUs, and use the CPU where there is none."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def start(description, epochs=3):
    """Returns the command line, with this rank's `device`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fixed", action="store_true", help="without the faults")
    parser.add_argument("--epochs", type=int, default=epochs)
    args = parser.parse_args()
    args.device = torch.device("cpu")
    if torch.cuda.is_available():
        args.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(args.device)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    torch.manual_seed(0)
    return args


def wrap(model, device):
    return DistributedDataParallel(model.to(device), None if device.type == "cpu" else [device.index])


def loader(data, batch, **settings):
    return DataLoader(data, batch, sampler=DistributedSampler(data), **settings)


def say(name, percent):
    if dist.get_rank() == 0:
        print(f"{name}: {percent:.1f}%")
