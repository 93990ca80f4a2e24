"""`gather` and `global_mean`, and the collectives that the blocks are made of."""

import numbers

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.distributed.device_mesh import DeviceMesh

from lightning_ddp_guard.taps import meshes, process_group
from lightning_ddp_guard.taps.patches import private

Group = dist.ProcessGroup | DeviceMesh | None  # None is all ranks
_HOST = torch.device("cpu")
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def process_group_of(group: Group) -> dist.ProcessGroup | None:
    """For a mesh of several dimensions this may make one, so every rank must ask."""
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim == 1:
        return group.get_group()
    return process_group.group_of(meshes.ranks_of(group)) or private(group, "_flatten")().get_group()


def group_size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if _is_distributed() else 1


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """By device type."""
    pairs = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
    return {kind: backend for kind, _, backend in pairs}


def collective_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """The device on which this group's collectives take tensors: the CPU wherever they take CPU tensors."""
    if not _is_distributed() or "cpu" in (backends := _backends(group)):
        return _HOST
    kind = next(iter(backends))
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    return bound or torch.device(kind, getattr(torch, kind).current_device())


def _sendable(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    return tensor.to(collective_device(group)) if tensor.is_cpu else tensor


def stack_from_ranks(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's tensor of one shape, along a new first dimension and on its own device. It carries no gradient."""
    dense = _sendable(tensor.detach().resolve_conj().resolve_neg().contiguous(), group)
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # backends refuse some dtypes
    ranks = group_size(group)
    joined = raw.new_empty(ranks * len(raw))
    if _backends(group).get(raw.device.type) == "nccl":
        # Given a list, NCCL would launch one more copy for each rank.
        into_one = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        into_one(joined, raw, group=group)
    else:
        dist.all_gather(list(joined.view(ranks, len(raw)).unbind()), raw, group=group)
    return joined.view(tensor.dtype).view(ranks, *tensor.shape).to(tensor.device)


def add_up(scratch: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum over ranks of a contiguous tensor, which may be overwritten. It carries no gradient."""
    total = _sendable(scratch, group)
    dist.all_reduce(total, group=group)
    return total.to(scratch.device)


class _Context(FunctionCtx):
    group: dist.ProcessGroup | None
    rows: slice


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        # A contiguous copy: gloo misreads strided memory, and the tensor is not ours to change.
        return add_up(tensor.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient, ctx.group), None


def sum_over_ranks(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """An all-reduce that can be differentiated any number of times."""
    return _Sum.apply(tensor, group)


def _agree_on_rows(tensor: Tensor, group: dist.ProcessGroup | None) -> tuple[tuple[int, ...], torch.dtype]:
    """Each rank's number of rows, and a dtype that holds them all: one rank's 0 may meet another's 0.5."""
    mine = [len(tensor), tensor.shape[1:].numel(), _DTYPES.index(tensor.dtype)]
    sizes, widths, codes = zip(*stack_from_ranks(torch.tensor(mine, device=tensor.device), group).tolist())
    if len(set(widths)) > 1:
        raise ValueError(
            "gather() needs tensors that differ in their first dimension only, and the ranks' rows have"
            f" {sorted(set(widths))} elements. This rank gave {tuple(tensor.shape)}."
        )
    dtype = _DTYPES[codes[0]]
    for code in sorted(set(codes) - {codes[0]}):
        dtype = torch.promote_types(dtype, _DTYPES[code])
    return sizes, dtype


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        sizes, dtype = _agree_on_rows(tensor, group)
        start, row = sum(sizes[: dist.get_rank(group)]), tensor.shape[1:]
        ctx.group, ctx.rows = group, slice(start, start + len(tensor))
        if not max(sizes) * row.numel():
            return tensor.new_empty((sum(sizes), *row), dtype=dtype)
        padded = tensor.new_zeros((max(sizes), *row), dtype=dtype)
        padded[: len(tensor)] = tensor
        return torch.cat([part[:size] for part, size in zip(stack_from_ranks(padded, group), sizes)])

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient, ctx.group)[ctx.rows], None


def gather(tensor: Tensor | float, group: Group = None) -> Tensor:
    """All ranks' tensors joined along the first dimension, in rank order, with gradients.

    The first dimension may differ between ranks; scalars and Python numbers become a vector. The result is on
    the tensor's device, which may be the host under any backend. On one process a tensor comes back as it is.
    Every rank must call it, and where gradients flow every rank must use the result. `group` is a process
    group or a device mesh; under tensor parallelism, pass the data-parallel one.
    """
    if isinstance(tensor, numbers.Number):
        tensor = torch.tensor([tensor], device=_HOST)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"gather() takes a tensor or a number, not {type(tensor).__name__}.")
    if group_size(group := process_group_of(group)) == 1:
        return tensor
    return _Gather.apply(tensor if tensor.dim() else tensor[None], group)


def total_and_count(block: str, total: Tensor, count: Tensor | float) -> tuple[Tensor, Tensor]:
    """A summed loss and its number of targets, as scalars of one dtype on the loss's device."""
    if not isinstance(total, Tensor):
        raise TypeError(f"{block}() takes the summed loss as a tensor, not {type(total).__name__}.")
    dtype = torch.promote_types(total.dtype, torch.float32)
    targets = count.detach() if isinstance(count, Tensor) else torch.as_tensor(count, dtype=dtype, device=_HOST)
    if total.numel() != 1 or targets.numel() != 1:
        raise ValueError(
            f"{block}() takes one summed loss and one count, not shapes"
            f' {tuple(total.shape)} and {tuple(targets.shape)}. Use reduction="sum" and mask.sum().'
        )
    local = total.reshape(()).to(dtype)
    if targets.is_cpu and not local.is_cpu:
        targets = local.new_full((), targets.item())  # the host would wait for a copy, but not for a fill
    return local, targets.reshape(()).to(local)


def global_mean(total: Tensor, count: Tensor | float, group: Group = None) -> Tensor:
    """A loss averaged over the targets of all ranks, from this rank's summed loss and number of targets.

    The value is the global mean on every rank. The gradient is scaled so that DDP's average over ranks
    is the gradient of that mean. With no target on any rank the result is 0. Every rank must call it.
    `group` is as for `gather`.
    """
    local, targets = total_and_count("global_mean", total, count)
    sums = torch.stack([local.detach(), targets])
    if (ranks := group_size(group := process_group_of(group))) > 1:
        sums = add_up(sums, group)
    weight = torch.where(sums[1] > 0, 1 / sums[1], 0)
    share = local * (ranks * weight)
    return share + (sums[0] * weight - share.detach())
