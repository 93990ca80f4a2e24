"""A small sample of every module's input and output."""

import math
import re
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence
from torchmetrics import Metric, MetricCollection

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.preflight.record.batches import tensors_in
from lightning_ddp_guard.preflight.record.records import ActivationSample
from lightning_ddp_guard.taps.layers import BatchNorm

MAX_ACTIVATIONS = 4000  # for each step
MAX_VALUES = 1024  # for each activation
_LOSS_NAME = re.compile(r"loss|criterion", re.IGNORECASE)


def _corner(tensor: Tensor) -> Tensor:
    sizes = list(tensor.shape)
    while math.prod(sizes) > MAX_VALUES:
        largest = sizes.index(max(sizes))
        sizes[largest] = (sizes[largest] + 1) // 2
    return torch.tensor(tensor.detach()[tuple(map(slice, sizes))].tolist(), dtype=torch.float64, device="cpu")


def _kind(module: nn.Module) -> str:
    if isinstance(module, BatchNorm) and not isinstance(module, SyncBatchNorm | nn.SyncBatchNorm):
        return "batchnorm" if module.training or module.running_mean is None else ""
    has_weights = next(module.parameters(), None) is not None
    return "loss" if _LOSS_NAME.search(type(module).__name__) and not has_weights else ""


class ActivationSampler:
    """Uses torch's global hooks, which leave nothing on the model for a copy to pick up."""

    def __init__(self, model: nn.Module) -> None:
        self.epsilon = 0.0
        # Metric objects depend on the batch by design, and take no part in the gradient.
        watched = ((n, m) for n, m in model.named_modules() if not isinstance(m, Metric | MetricCollection))
        self._names = {id(module): name for name, module in watched if name}
        self._activations: list[ActivationSample] = []
        self._handles = [
            register_module_forward_pre_hook(lambda module, inputs: self._add(module, inputs, False)),
            register_module_forward_hook(lambda module, _, output: self._add(module, output, True)),
        ]

    def take(self) -> list[ActivationSample]:
        activations, self._activations = self._activations, []
        return activations

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _add(self, module: nn.Module, value: object, is_output: bool) -> None:
        if id(module) not in self._names or len(self._activations) >= MAX_ACTIVATIONS:
            return
        shape: tuple[int, ...] = ()
        corner = None
        # A packed sequence is sorted by length, so its corner is another sample's in a larger batch.
        packed = isinstance(value, tuple) and any(isinstance(v, PackedSequence) for v in (value, *value))
        tensors = (tensor for tensor in tensors_in(value) if tensor.dim() or tensor.requires_grad)
        if not packed and (tensor := next(tensors, None)) is not None:
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
            with suppress(RuntimeError, TypeError):  # complex, or without storage as under vmap
                shape, corner = tuple(tensor.shape), _corner(tensor)
        self._activations.append(ActivationSample(self._names[id(module)], is_output, shape, corner, _kind(module)))
