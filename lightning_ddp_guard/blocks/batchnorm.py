"""BatchNorm over the batches of all ranks, on CPUs and GPUs alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ddp_guard.blocks.collectives import group_size, stack_from_ranks
from lightning_ddp_guard.compat.layers import BatchNorm

Model = TypeVar("Model", bound=nn.Module)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@torch.no_grad()
def _global_statistics(x: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """Mean, biased variance and count. Ranks send variances, since raw squares cancel badly."""
    wide = _widened(x)
    local = wide.new_zeros((3, x.shape[1]))
    if x.numel():
        local[1], local[0] = torch.var_mean(wide, _other_dims(x), correction=0)
        local[2] = x.numel() // x.shape[1]
    means, variances, counts = stack_from_ranks(local, group).unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0), count


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, scale: Tensor, count: Tensor, group: Any) -> Tensor:
        normal = (_widened(x) - _per_channel(mean, x)) * _per_channel(scale, x)
        ctx.save_for_backward(x, mean, scale, count)
        ctx.group = group
        return normal

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, scale, count = ctx.saved_tensors
        normal = (_widened(x) - _per_channel(mean, x)) * _per_channel(scale, x)
        sums = torch.stack([gradient.sum(_other_dims(x)), (gradient * normal).sum(_other_dims(x))])
        dist.all_reduce(sums, group=ctx.group)
        shift, slope = (_per_channel(row, x) for row in sums / count.clamp(min=1))
        result = (gradient - shift - normal * slope) * _per_channel(scale, x)
        return result.to(x.dtype), None, None, None, None


class _Synchronised(TorchFunctionMode):
    """Swaps the batch-norm call of a layer's own `forward`, however that `forward` makes it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            order = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
        elif func is torch.batch_norm:
            order = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
        else:
            order = None
        named = dict(zip(order, args)) | (kwargs or {}) if order else {}
        return self._batch_norm(**named) if named.get("training") else func(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        momentum: float = 0.1,
        eps: float = 1e-5,
        **_: Any,
    ) -> Tensor:
        mean, variance, count = _global_statistics(input, self.group)
        if running_mean is not None and running_var is not None:
            unbiased = variance * count / (count - 1).clamp(min=1)
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        result = _Normalise.apply(input, mean, torch.rsqrt(variance + eps), count, self.group)
        if weight is not None:
            result = result * _per_channel(weight, input)
        if bias is not None:
            result = result + _per_channel(bias, input)
        return result.to(input.dtype)


class SyncBatchNorm(BatchNorm):
    """BatchNorm whose training statistics come from all ranks. It takes `nn.BatchNorm1d`'s arguments.

    Ranks may have batches of different sizes, or empty ones. Every rank must run the layer equally often
    in training mode. In evaluation mode and on one process it is plain BatchNorm, to the bit.
    """

    process_group: dist.ProcessGroup | None = None
    converted_from: type[nn.Module] | None = None

    def __init__(self, *args: Any, process_group: dist.ProcessGroup | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.process_group = process_group

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training and group_size(self.process_group) > 1:
            return self._synchronised_forward(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def _synchronised_forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._synchronised_forward)(*args, **kwargs)
        with _Synchronised(self.process_group):
            return super().forward(*args, **kwargs)

    def _check_input_dim(self, input: Tensor) -> None:
        if self.converted_from is not None:
            super()._check_input_dim(input)
        elif input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs an input of 2 dimensions or more, not {input.dim()}.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A converted class has no importable name, so it is made again on loading.
        if self.converted_from is None:
            return super().__reduce_ex__(protocol)
        return _blank_converted, (self.converted_from,), self.__dict__.copy()

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: dist.ProcessGroup | None = None) -> Model:
        """Synchronise every BatchNorm in `module`, in place, and return `module`.

        Each layer stays the same object, with its class's `forward`, its hooks, its parameters and its
        `state_dict` keys. Layers that are already synchronised are left alone.
        """
        for name, layer in module.named_modules():
            if isinstance(layer, BatchNorm) and not isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm):
                layer.__class__ = _converted_class(cast(Any, type(layer)))
                layer.__dict__["process_group"] = process_group
            elif isinstance(layer, nn.LazyBatchNorm1d | nn.LazyBatchNorm2d | nn.LazyBatchNorm3d):
                raise ValueError(f"{name or 'The layer'} is lazy. Run one forward pass before converting it.")
        return module


def revert(layer: nn.Module) -> None:
    """Undo the conversion of one layer."""
    if isinstance(layer, SyncBatchNorm) and layer.converted_from is not None:
        del layer.process_group
        layer.__class__ = layer.converted_from  # type: ignore[assignment]


@functools.cache
def _converted_class(original: Any) -> Any:
    return type(f"Sync{original.__name__}", (SyncBatchNorm, original), {"converted_from": original})


def _blank_converted(original: Any) -> SyncBatchNorm:
    return object.__new__(_converted_class(original))
