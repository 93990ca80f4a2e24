"""`F.batch_norm` in training mode over the batches of all ranks, and its derivatives."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx

from lightning_ddp_guard.blocks.batchnorm_kernels import (
    Portable,
    Statistics,
    kernels_for,
    memory_format,
    other_dims,
    per_channel,
    wide_dtype,
    widened,
)
from lightning_ddp_guard.blocks.collectives import add_up, sum_over_ranks

Gradients = tuple[Tensor | None, Tensor, Tensor]  # of the input, the weight and the bias


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]
    needs_input_grad: tuple[bool, ...]
    kernels: Portable
    group: dist.ProcessGroup | None


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        stats: Statistics,
        kernels: Portable,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, *stats)  # type: ignore[arg-type]
        ctx.kernels, ctx.group = kernels, group
        return kernels.normalise(x, weight, bias, stats) if x.numel() else torch.empty_like(x)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, spread, counts = ctx.saved_tensors
        derive = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        found = derive(ctx, gradient, x, weight, Statistics(mean, spread, counts))
        return *(value if needed else None for value, needed in zip(found, ctx.needs_input_grad)), None, None, None


def _gradients(ctx: _Context, gradient: Tensor, x: Tensor, weight: Tensor | None, stats: Statistics) -> Gradients:
    if x.numel():
        gradient = gradient.contiguous(memory_format=memory_format(x))
        of_weight, of_bias, sums = ctx.kernels.sums(gradient, x, weight, stats)
    else:
        # Zeros and not None, so that DDP and the layers before this one still take part.
        of_weight, of_bias = torch.zeros_like(stats.mean), torch.zeros_like(stats.mean)
        sums = torch.stack([of_weight, of_bias])
    if not ctx.needs_input_grad[0]:
        return None, of_weight, of_bias
    sums = add_up(sums, ctx.group)
    of_input = ctx.kernels.input_gradient(gradient, x, weight, stats, sums) if x.numel() else torch.empty_like(x)
    return of_input, of_weight, of_bias


def _differentiable_gradients(
    ctx: _Context, gradient: Tensor, x: Tensor, weight: Tensor | None, stats: Statistics
) -> Gradients:
    """For `create_graph=True`. The statistics are made again, so that the graph knows how they depend on `x`."""
    gradient, near = widened(gradient), widened(x) - per_channel(stats.mean, x)
    local = torch.stack([terms.sum(other_dims(x)) for terms in (near, near * near, gradient, gradient * near)])
    offset, square, shift, product = sum_over_ranks(local, ctx.group) / stats.counts.sum().clamp(min=1)
    # The offset's value is 0, so nothing cancels. Its derivative is the mean's.
    inverse = (square - offset * offset + ctx.kernels.eps).rsqrt()
    slope = (product - offset * shift) * inverse * inverse
    scale = inverse if weight is None else inverse * weight
    of_input = gradient - per_channel(shift - offset * slope, x) - near * per_channel(slope, x)
    return (of_input * per_channel(scale, x)).to(x.dtype), (local[3] - offset * local[2]) * inverse, local[2]


def synchronised_batch_norm(
    group: dist.ProcessGroup | None,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x = input.contiguous(memory_format=memory_format(input))
    kernels = kernels_for(x, eps)
    with torch.no_grad():
        stats, unbiased = kernels.statistics(x, group)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(stats.mean.to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    weight, bias = (None if tensor is None else tensor.to(wide_dtype(x)).contiguous() for tensor in (weight, bias))
    return _Normalise.apply(x, weight, bias, stats, kernels, group)
