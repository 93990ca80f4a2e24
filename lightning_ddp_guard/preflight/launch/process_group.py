"""The process group of a run: private to it, and on gloo as capable as on the GPUs that the script is for."""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.preflight.launch.laptop.aliases import replace_everywhere
from lightning_ddp_guard.preflight.launch.laptop.world import World
from lightning_ddp_guard.preflight.record import torch_internals
from lightning_ddp_guard.preflight.record.records import Seat


def prepare(spec: Seat, world: World, is_a_replay: bool) -> None:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback
    )
    _rendezvous_in_a_file(spec, world)
    if spec.accelerator == "cpu":
        torch_internals.make_gather_gradients_contiguous()
        _complete_all_reduce()
        _accept_what_nccl_does()
    if is_a_replay:
        _keep_gradient_in_all_gather()


def _rendezvous_in_a_file(spec: Seat, world: World) -> None:
    """No port is needed, so none can be taken."""
    initialise = dist.init_process_group
    name = "gloo" if spec.accelerator == "cpu" else "nccl"

    groups, process = itertools.count(), os.getpid()

    @functools.wraps(initialise)
    def initialise_in_file(*args: object, **kwargs: object) -> None:
        if os.getpid() != process:
            raise RuntimeError(
                "The check starts ranks as torchrun or mp.spawn does, and not as processes of the script's."
            )
        world.shrink(int(inspect.signature(initialise).bind(*args, **kwargs).arguments.get("world_size") or -1))
        store = dist.FileStore(str(spec.folder / f"rendezvous{next(groups)}"), -1)  # -1: no rank deletes it
        initialise(name, store=store, rank=spec.rank, world_size=spec.world_size)

    replace_everywhere({initialise: initialise_in_file})


def _accept_what_nccl_does() -> None:
    barrier: Callable[..., object] = dist.barrier
    new_group: Callable[..., object] = dist.new_group
    gather: Callable[..., object] = dist.all_gather_into_tensor

    @functools.wraps(barrier)
    def without_devices(*args: object, **kwargs: object) -> object:
        return barrier(*args[:2], **kwargs | {"device_ids": None})

    @functools.wraps(new_group)
    def on_gloo(ranks: Sequence[int] | None = None, *_: object, **kwargs: object) -> object:
        return new_group(ranks, use_local_synchronization=kwargs.get("use_local_synchronization", False))

    @functools.wraps(gather)
    def stacked_too(output_tensor: Tensor, input_tensor: Tensor, *args: object, **kwargs: object) -> object:
        return gather(output_tensor.view(-1), input_tensor.reshape(-1), *args, **kwargs)

    replace_everywhere({barrier: without_devices, new_group: on_gloo, gather: stacked_too})


def _complete_all_reduce() -> None:
    """gloo misreads strided tensors, and not every version can average."""
    all_reduce: Callable[..., dist.Work] = dist.all_reduce

    @functools.wraps(all_reduce)
    def complete(
        tensor: Tensor, op: object = dist.ReduceOp.SUM, group: dist.ProcessGroup | None = None, async_op: bool = False
    ) -> object:
        average = op == dist.ReduceOp.AVG
        if not average and (tensor.is_sparse or tensor.is_contiguous()):
            return all_reduce(tensor, op, group, async_op)
        result = tensor.detach().clone(memory_format=torch.contiguous_format)
        work = all_reduce(result, dist.ReduceOp.SUM if average else op, group, True)
        work.wait()
        torch_internals.overwrite(tensor, result / dist.get_world_size(group) if average else result)
        return work if async_op else None

    replace_everywhere({all_reduce: complete})


def _keep_gradient_in_all_gather() -> None:
    """Otherwise a group of one would lose the same gradient as the ranks, and agree with them."""
    all_gather: Callable[..., object] = dist.all_gather

    @functools.wraps(all_gather)
    def keep_gradient(tensor_list: list[Tensor], tensor: Tensor, *args: object, **kwargs: object) -> object:
        work = all_gather(tensor_list, tensor.detach(), *args, **kwargs)
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor_list[0] = tensor
        return work

    dist.all_gather = keep_gradient
