"""A small sample of every module's input and output."""

import math
import re
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence
from torchmetrics import Metric, MetricCollection

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.preflight.record.batches import shapes_in, tensors_in
from lightning_ddp_guard.preflight.record.observations import ActivationSample
from lightning_ddp_guard.preflight.record.places import definition_of, line_in_fit
from lightning_ddp_guard.taps.layers import BatchNorm
from lightning_ddp_guard.taps.meshes import is_distributed

MAX_ACTIVATIONS = 4000  # for each step
MAX_VALUES = 1024  # for each activation
MAX_ROWS = 1024  # for each rank
_SUMS_IN_A_ROW = 13  # a prime, so that no layout puts one channel or position into one sum
_LOSS_NAME = re.compile(r"loss|criterion", re.IGNORECASE)


def _corner(tensor: Tensor) -> Tensor:
    sizes = list(tensor.shape)
    while math.prod(sizes) > MAX_VALUES:
        largest = sizes.index(max(sizes))
        sizes[largest] = (sizes[largest] + 1) // 2
    return torch.tensor(tensor.detach()[tuple(map(slice, sizes))].tolist(), dtype=torch.float64, device="cpu")


def _rows(values: Tensor, dim: int) -> Tensor:
    """A few sums for each entry along `dim`, in which every value of that entry takes part."""
    flat = values.movedim(dim, 0).reshape(values.shape[dim], -1)
    whole = flat.shape[1] - flat.shape[1] % _SUMS_IN_A_ROW
    sums = flat[:, :whole].unflatten(1, (whole // _SUMS_IN_A_ROW, _SUMS_IN_A_ROW)).sum(1)
    sums[:, : flat.shape[1] - whole] += flat[:, whole:]
    return torch.tensor(sums.tolist(), dtype=torch.float32, device="cpu")


def _kind(module: nn.Module) -> str:
    if isinstance(module, BatchNorm) and not isinstance(module, SyncBatchNorm | nn.SyncBatchNorm):
        return "batchnorm" if module.training or module.running_mean is None else ""
    has_weights = next(module.parameters(), None) is not None
    return "loss" if _LOSS_NAME.search(type(module).__name__) and not has_weights else ""


class ActivationSampler:
    """Uses torch's global hooks, which leave nothing on the model for a copy to pick up."""

    def __init__(self, model: nn.Module, joined_batches: int) -> None:
        self.epsilon = 0.0
        self.running: list[str] = []
        self._max_rows = MAX_ROWS * joined_batches
        self._batch_sizes: set[int] = set()
        # Metric objects depend on the batch by design, and take no part in the gradient.
        watched = ((n, m) for n, m in model.named_modules() if not isinstance(m, Metric | MetricCollection))
        self._names = {id(module): name for name, module in watched if name}
        self._activations: list[ActivationSample] = []
        self._handles = [
            register_module_forward_pre_hook(lambda module, inputs: self._add(module, inputs, False)),
            register_module_forward_hook(lambda module, _, output: self._add(module, output, True)),
        ]

    def expect(self, batch: object) -> None:
        """The samples of an activation lie along its first dimension or, where the size fits, its second."""
        self._batch_sizes = {size for shape in shapes_in(batch) for size in shape[:2]}
        self.running = []

    def take(self) -> list[ActivationSample]:
        activations, self._activations = self._activations, []
        return activations

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _add(self, module: nn.Module, value: object, is_output: bool) -> None:
        if (name := self._names.get(id(module))) is None:
            return
        self.running = self.running[:-1] if is_output else [*self.running, name]
        if len(self._activations) >= MAX_ACTIVATIONS:
            return
        line = definition_of(type(module).forward) or line_in_fit()
        activation = ActivationSample(name, is_output, (), None, _kind(module), line=line)
        # A packed sequence is sorted by length, so its corner is another sample's in a larger batch.
        packed = isinstance(value, tuple) and any(isinstance(v, PackedSequence) for v in (value, *value))
        tensors = (tensor for tensor in tensors_in(value) if tensor.dim() or tensor.requires_grad)
        if not packed and (tensor := next(tensors, None)) is not None and not is_distributed(tensor):
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
            with suppress(RuntimeError, TypeError):  # complex, or without storage as under vmap
                activation = self._with_values(activation, tensor)
        self._activations.append(activation)

    def _with_values(self, activation: ActivationSample, tensor: Tensor) -> ActivationSample:
        corner, values = _corner(tensor), tensor.detach().float()
        if not math.isfinite(norm := float(values.norm())):
            norm = float((values := values.nan_to_num(0, 0, 0)).norm())
        sizes = enumerate(tensor.shape[:2]) if tensor.numel() else ()
        dims = [dim for dim, size in sizes if size <= self._max_rows and (dim == 0 or size in self._batch_sizes)]
        return replace(
            activation,
            shape=tuple(tensor.shape),
            corner=corner,
            rows={dim: _rows(values, dim) for dim in dims},
            first_positions={dim: _rows(values.select(1 - dim, 0), 0) for dim in dims if values.dim() > 2},
            norm=norm,
        )
