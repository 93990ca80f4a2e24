"""The process group of a run: private to it, and on gloo as capable as on the GPUs that the script is for."""

import functools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.compat import parity as compat
from lightning_ddp_guard.parity.records import Seat


def prepare(seat: Seat) -> None:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback
    )
    _meet_in_a_file(seat)
    if seat.settings.accelerator == "cpu":
        compat.make_gather_gradients_contiguous()
        _complete_all_reduce()
    if seat.plan.group_of_one:
        _keep_gradient_in_all_gather()


def _meet_in_a_file(seat: Seat) -> None:
    """No port is needed, so none can be taken."""
    initialise = dist.init_process_group
    name = "gloo" if seat.settings.accelerator == "cpu" else "nccl"

    @functools.wraps(initialise)
    def initialise_in_file(*_: Any, **__: Any) -> None:
        store = dist.FileStore(str(seat.folder / "rendezvous"), seat.world_size)
        initialise(name, store=store, rank=seat.rank, world_size=seat.world_size)

    dist.init_process_group = initialise_in_file


def _complete_all_reduce() -> None:
    """gloo misreads strided tensors, and not every version can average."""
    all_reduce = dist.all_reduce

    @functools.wraps(all_reduce)
    def complete(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        average = op == dist.ReduceOp.AVG
        if not average and (tensor.is_sparse or tensor.is_contiguous()):
            return all_reduce(tensor, op, group, async_op)
        result = tensor.detach().clone(memory_format=torch.contiguous_format)
        work = all_reduce(result, dist.ReduceOp.SUM if average else op, group, True)
        work.wait()
        compat.overwrite(tensor, result / dist.get_world_size(group) if average else result)
        return work if async_op else None

    dist.all_reduce = complete


def _keep_gradient_in_all_gather() -> None:
    """Otherwise a group of one would lose the same gradient as the ranks, and agree with them."""
    all_gather = dist.all_gather

    @functools.wraps(all_gather)
    def keep_gradient(tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        work = all_gather(tensor_list, tensor.detach(), *args, **kwargs)
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor_list[0] = tensor
        return work

    dist.all_gather = keep_gradient
