"""One rank's arithmetic for a synchronised BatchNorm, in two versions. Neither makes the host wait.

Statistics, weights and sums are float32 or wider, whatever the input is. Only `statistics` takes an empty input.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.blocks.collectives import stack_from_ranks

FUSED_DEVICES = {"cuda"}
# CUDA's merge divides by the count so far, so an empty first rank must not send 0. This truncates to 0.
_NEXT_TO_NOTHING = 1e-20


class Statistics(NamedTuple):
    """Of each channel over all ranks. `spread` and `counts` are in the form that their kernels take."""

    mean: Tensor
    spread: Tensor
    counts: Tensor


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def memory_format(x: Tensor) -> torch.memory_format:
    formats = (torch.channels_last, torch.channels_last_3d)
    return next((form for form in formats if x.is_contiguous(memory_format=form)), torch.contiguous_format)


class Portable:
    """Built on BatchNorm's evaluation kernels, which every device has. The spread is the biased variance."""

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def statistics(self, x: Tensor, group: dist.ProcessGroup | None) -> tuple[Statistics, Tensor]:
        """With the unbiased variance. Ranks send variances, since raw squares cancel badly."""
        channels = x.shape[1]
        if x.numel():
            variance, mean = torch.var_mean(widened(x), other_dims(x), correction=0)
            local = torch.cat([mean, variance, mean.new_full((1,), x.numel() // channels)])
        else:
            local = x.new_zeros(2 * channels + 1, dtype=wide_dtype(x))
        means, variances, counts = stack_from_ranks(local, group).split([channels, channels, 1], 1)
        count = counts.sum(0).clamp_(min=1)
        shares = counts / count
        mean = (shares * means).sum(0)
        gaps = means - mean
        variance = variances.addcmul(gaps, gaps).mul_(shares).sum(0)
        return Statistics(mean, variance, count), (variance * count).div_((count - 1).clamp_(min=1))

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Statistics) -> Tensor:
        return torch.native_batch_norm(x, weight, bias, stats.mean, stats.spread, False, 0.0, self.eps)[0]

    def sums(self, gradient: Tensor, x: Tensor, weight: Tensor | None, stats: Statistics) -> tuple[Tensor, ...]:
        """The weight's and the bias's gradients, and the two sums that `input_gradient` needs from all ranks."""
        weight = torch.ones_like(stats.mean) if weight is None else weight
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, stats.mean, stats.spread, None, None, False, self.eps, [False, True, True]
        )
        return of_weight, of_bias, torch.stack([of_bias, of_weight])

    def input_gradient(
        self, gradient: Tensor, x: Tensor, weight: Tensor | None, stats: Statistics, sums: Tensor
    ) -> Tensor:
        scale = (stats.spread + self.eps).rsqrt_()
        if weight is not None:
            scale.mul_(weight)
        shift, slope = sums.mul_(scale).div_(-stats.counts)
        return self.normalise(widened(x), slope, shift, stats).addcmul_(gradient, per_channel(scale, x)).to(x.dtype)


class Fused(Portable):
    """torch's CUDA kernels for this purpose. The spread is the inverse standard deviation."""

    def statistics(self, x: Tensor, group: dist.ProcessGroup | None) -> tuple[Statistics, Tensor]:
        channels = x.shape[1]
        count = x.numel() // channels
        if count:
            mean, spread = torch.batch_norm_stats(x, self.eps)
        else:
            mean = x.new_zeros(channels, dtype=wide_dtype(x))
            spread = torch.ones_like(mean)
        local = torch.cat([mean, spread, mean.new_full((1,), count or _NEXT_TO_NOTHING)])
        means, spreads, counts = stack_from_ranks(local, group).split([channels, channels, 1], 1)
        counts = counts[:, 0]
        # Not the layer's own buffers: the kernel counts in their dtype, and float16 ends at 65,504.
        spare, unbiased = mean.new_zeros((2, channels))
        mean, spread = torch.batch_norm_gather_stats_with_counts(
            x, means, spreads, spare, unbiased, 1.0, self.eps, counts
        )
        if count < 2:  # there may be one value in all, for which the kernel divides by 0
            unbiased.masked_fill_(counts.sum() < 2, 0)
        return Statistics(mean, spread, counts.to(torch.int32)), unbiased

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Statistics) -> Tensor:
        return torch.batch_norm_elemt(x, weight, bias, stats.mean, stats.spread, self.eps)

    def sums(self, gradient: Tensor, x: Tensor, weight: Tensor | None, stats: Statistics) -> tuple[Tensor, ...]:
        affine = weight is not None
        plain, centred, of_weight, of_bias = torch.batch_norm_backward_reduce(
            gradient, x, stats.mean, stats.spread, weight, True, affine, affine
        )
        return of_weight, of_bias if affine else plain, torch.stack([plain, centred])

    def input_gradient(
        self, gradient: Tensor, x: Tensor, weight: Tensor | None, stats: Statistics, sums: Tensor
    ) -> Tensor:
        plain, centred = sums
        return torch.batch_norm_backward_elemt(
            gradient, x, stats.mean, stats.spread, weight, plain, centred, stats.counts
        )


def kernels_for(x: Tensor, eps: float) -> Portable:
    return Fused(eps) if x.device.type in FUSED_DEVICES else Portable(eps)
