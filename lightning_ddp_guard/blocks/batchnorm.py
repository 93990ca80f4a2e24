"""BatchNorm over the batches of all ranks, on CPUs and GPUs alike."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import SupportsIndex, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ddp_guard.blocks.batchnorm_function import synchronised_batch_norm
from lightning_ddp_guard.blocks.collectives import Group, group_size, process_group_of
from lightning_ddp_guard.taps.layers import BatchNorm

Model = TypeVar("Model", bound=nn.Module)
_SIGNATURES = (
    (F.batch_norm, ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")),
    (torch.batch_norm, ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")),
)


class SynchronisedStatistics(TorchFunctionMode):
    """Inside it, each batch-norm call in training mode takes its statistics from all ranks of `group`.

    It swaps the call however a layer's own `forward` makes it. On one process it changes nothing.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        order = next((names for known, names in _SIGNATURES if func is known), ())
        named = dict(zip(order, args)) | {name: kwargs[name] for name in order if name in kwargs}
        if not named.pop("training", False) or group_size(self.group) == 1:
            return func(*args, **kwargs)
        return synchronised_batch_norm(self.group, **named)  # type: ignore[arg-type]


class SyncBatchNorm(BatchNorm):
    """BatchNorm whose training statistics come from all ranks. It takes `nn.BatchNorm1d`'s arguments.

    Ranks may have batches of different sizes, or empty ones. Every rank must run the layer equally often
    in training mode. In evaluation mode and on one process it is plain BatchNorm, to the bit. It can be
    differentiated twice, as a gradient penalty needs.
    """

    process_group: dist.ProcessGroup | None = None
    converted_from: type[nn.Module] | None = None

    def __init__(self, *args: object, process_group: Group = None, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[arg-type]
        self.process_group = process_group_of(process_group)

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        if self.training and group_size(self.process_group) > 1:
            return self._synchronised_forward(*args, **kwargs)
        return super().forward(*args, **kwargs)  # type: ignore[arg-type]

    def _synchronised_forward(self, *args: object, **kwargs: object) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._synchronised_forward)(*args, **kwargs)
        with SynchronisedStatistics(self.process_group):
            return super().forward(*args, **kwargs)  # type: ignore[arg-type]

    def _check_input_dim(self, input: Tensor) -> None:
        if self.converted_from is not None:
            super()._check_input_dim(input)
        elif input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs an input of 2 dimensions or more, not {input.dim()}.")

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        # A converted class has no importable name, so it is made again on loading.
        if self.converted_from is None:
            return super().__reduce_ex__(protocol)
        return _blank_converted, (self.converted_from,), self.__dict__.copy()

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Group = None) -> Model:
        """Synchronise every BatchNorm in `module`, in place, and return `module`.

        Each layer stays the same object, with its class's `forward`, its hooks, its parameters and its
        `state_dict` keys. Layers that are already synchronised are left alone. `process_group` may be a device mesh.
        """
        for name, layer in module.named_modules():
            if isinstance(layer, BatchNorm) and not isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm):
                original: type = type(layer)
                layer.__class__ = _converted_class(original)
                layer.__dict__["process_group"] = process_group_of(process_group)
            elif isinstance(layer, nn.LazyBatchNorm1d | nn.LazyBatchNorm2d | nn.LazyBatchNorm3d):
                raise ValueError(f"{name or 'The layer'} is lazy. Run one forward pass before converting it.")
        return module


@functools.cache
def _converted_class(original: type) -> type[SyncBatchNorm]:
    return type(f"Sync{original.__name__}", (SyncBatchNorm, original), {"converted_from": original})


def _blank_converted(original: type) -> SyncBatchNorm:
    return object.__new__(_converted_class(original))
