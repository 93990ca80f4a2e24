"""A simulated GPU with NCCL, for the ranks of the `launch` fixture. It was never compared with hardware.

It models when the host waits, how many kernels are launched, a full device, and collectives that never end. It has
one stream, and no time, events, pinned memory, autocast, NCCL timeouts, point-to-point calls or reduce-scatter.
The backward pass runs on the calling thread.
"""

import functools
import os
import sys
import traceback
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from support import jobs, simulated_gpu_device, simulated_gpu_nccl
from support.ranks import rank, world
from support.simulated_gpu_device import KIND, counting, out_of_memory, spent

__all__ = [
    "DEVICE",
    "counting",
    "fit",
    "install",
    "join_group",
    "needed",
    "options",
    "out_of_memory",
    "spent",
    "trained",
]

DEVICE = f"{KIND}:0"  # on every rank
needed = pytest.mark.skipif(torch.__version__ < "2.13", reason="the simulated GPU uses private names of torch 2.13")


@functools.cache
def install():
    """Call it in a rank, before its process group is made. It cannot be undone."""
    assert "TEST_RANK" in os.environ, "the simulated GPU would outlive the test: install it inside a rank"
    libraries = simulated_gpu_device.register(), simulated_gpu_nccl.register()
    torch.cuda.stream, torch.cuda.Stream = nullcontext, lambda: None  # Lightning wraps the model on a side stream
    real_frames = sys._current_frames
    sys._current_frames = lambda: {thread: _as_if_native(frame) for thread, frame in real_frames().items()}
    return libraries


def _as_if_native(innermost):
    """A real device waits in C++, so a watchdog must not find the simulation on a stack."""
    own = (simulated_gpu_device.__file__, simulated_gpu_nccl.__file__)
    callers = [frame.f_back for frame, _ in traceback.walk_stack(innermost) if frame.f_code.co_filename in own]
    return callers[-1] if callers else innermost


def join_group(backend="nccl"):
    """For tests that need a process group and no Trainer."""
    install()
    dist.init_process_group(backend, rank=rank(), world_size=world())


class Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        assert device.type == KIND

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(DEVICE) for _ in range(devices)]


def options():
    """The arguments that put a Trainer on the simulated GPU."""
    install()
    return {"accelerator": Accelerator()}


def fit(model, *loaders, **more):
    return jobs.fit(model, *loaders, **options() | more)


def trained(model, *loaders, **more):
    return jobs.trained(model, *loaders, **options() | more)
