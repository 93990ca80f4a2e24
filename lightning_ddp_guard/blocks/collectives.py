"""`gather` and `global_mean`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def group_size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def stack_from_ranks(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's tensor of one shape, along a new first dimension. It carries no gradient."""
    # As bytes, because backends refuse some dtypes.
    raw = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    stacked = raw.new_empty((group_size(group), raw.numel()))
    dist.all_gather(list(stacked.unbind()), raw, group=group)
    return stacked.view(-1).view(tensor.dtype).view(len(stacked), *tensor.shape)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        row = torch.Size(tensor.shape[1:]).numel() * tensor.element_size()
        shapes = stack_from_ranks(torch.tensor([len(tensor), row], device=tensor.device), group).tolist()
        sizes, row_bytes = zip(*shapes)
        if len(set(row_bytes)) > 1:
            raise ValueError(
                "gather() needs tensors that differ in their first dimension only, and the ranks' rows have"
                f" {sorted(set(row_bytes))} bytes. This rank gave {tuple(tensor.shape)}, {tensor.dtype}."
            )
        ctx.group, ctx.start, ctx.size = group, sum(sizes[: dist.get_rank(group)]), len(tensor)
        if not max(sizes) * row:
            return tensor.new_empty((sum(sizes), *tensor.shape[1:]))
        padded = tensor.new_zeros((max(sizes), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        return torch.cat([part[:size] for part, size in zip(stack_from_ranks(padded, group), sizes)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A contiguous copy: gloo misreads strided memory, and the incoming gradient is not ours to change.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.start : ctx.start + ctx.size], None


def gather(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """All ranks' tensors joined along the first dimension, in rank order, with gradients.

    The first dimension may differ between ranks; scalars become a vector. On one process this is the
    identity. Every rank must call it, and where gradients flow every rank must use the result.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"gather() takes a tensor, not {type(tensor).__name__}.")
    if group_size(group) == 1:
        return tensor
    return _Gather.apply(tensor if tensor.dim() else tensor[None], group)


def global_mean(total: Tensor, count: Tensor | float, group: dist.ProcessGroup | None = None) -> Tensor:
    """A loss averaged over the targets of all ranks, from this rank's summed loss and number of targets.

    The value is the global mean on every rank. The gradient is scaled so that DDP's average over ranks
    is the gradient of that mean. With no target on any rank the result is 0. Every rank must call it.
    """
    if not isinstance(total, Tensor):
        raise TypeError(f"global_mean() takes the summed loss as a tensor, not {type(total).__name__}.")
    dtype = torch.promote_types(total.dtype, torch.float32)
    targets = torch.as_tensor(count, device=total.device).detach().to(dtype)
    if total.numel() != 1 or targets.numel() != 1:
        raise ValueError(
            "global_mean() takes one summed loss and one count, not shapes"
            f' {tuple(total.shape)} and {tuple(targets.shape)}. Use reduction="sum" and mask.sum().'
        )
    local = total.reshape(()).to(dtype)
    sums = torch.stack([local.detach(), targets.reshape(())])
    if (ranks := group_size(group)) > 1:
        dist.all_reduce(sums, group=group)
    weight = torch.where(sums[1] > 0, 1 / sums[1], 0)
    share = local * (ranks * weight)
    return share + (sums[0] * weight - share.detach())
