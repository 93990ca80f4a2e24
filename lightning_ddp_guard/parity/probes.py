"""A small sample of every module's input and output, and the first of them that differs between two runs."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence
from torchmetrics import Metric, MetricCollection

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.compat.layers import BatchNorm
from lightning_ddp_guard.parity.joining import tensors_in
from lightning_ddp_guard.parity.records import Probe

MAX_PROBES = 4000  # for each step
MAX_VALUES = 1024  # for each probe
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


class Prober:
    """Uses torch's global hooks, which leave nothing on the model for a copy to pick up."""

    def __init__(self, model: nn.Module) -> None:
        self.epsilon = 0.0
        # Metric objects depend on the batch by design, and take no part in the gradient.
        watched = ((n, m) for n, m in model.named_modules() if not isinstance(m, Metric | MetricCollection))
        self._names = {id(module): name for name, module in watched if name}
        self._probes: list[Probe] = []
        self._handles = [
            register_module_forward_pre_hook(lambda module, inputs: self._add(module, inputs, False)),
            register_module_forward_hook(lambda module, _, output: self._add(module, output, True)),
        ]

    def take(self) -> list[Probe]:
        probes, self._probes = self._probes, []
        return probes

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _add(self, module: nn.Module, value: Any, is_output: bool) -> None:
        if id(module) not in self._names or len(self._probes) >= MAX_PROBES:
            return
        shape, corner = (), None
        # A packed sequence is sorted by length, so its corner is another sample's in a larger batch.
        packed = isinstance(value, tuple) and any(isinstance(v, PackedSequence) for v in (value, *value))
        tensors = (tensor for tensor in tensors_in(value) if tensor.dim() or tensor.requires_grad)
        if not packed and (tensor := next(tensors, None)) is not None:
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
            with suppress(RuntimeError, TypeError):  # complex, or without storage as under vmap
                shape, corner = tuple(tensor.shape), _corner(tensor)  # type: ignore[assignment]
        self._probes.append(Probe(self._names[id(module)], is_output, shape, corner, _kind(module)))


@dataclass(frozen=True)
class Departure:
    """Where rank 0's first sample stops being what it is in one process."""

    module: str
    kind: str  # as in Probe, or "input": in the step's own code, ahead of `module`
    gap: float
    rows: int


def _numbered(probes: list[Probe]) -> Iterator[tuple[tuple[str, bool, int], Probe]]:
    calls: Counter[tuple[str, bool]] = Counter()
    for probe in probes:
        calls[probe.module, probe.is_output] += 1
        yield (probe.module, probe.is_output, calls[probe.module, probe.is_output]), probe


def _gap(ours: Probe, theirs: Probe | None) -> float:
    if theirs is None or ours.corner is None or theirs.corner is None or len(ours.shape) != len(theirs.shape):
        return 0.0
    if not ours.corner.numel() or not theirs.corner.numel():
        return 0.0
    # A dimension whose size differs is the batch or is padded: only its first entry surely corresponds.
    sizes = zip(ours.shape, theirs.shape, ours.corner.shape, theirs.corner.shape)
    common = tuple(slice(min(a, b) if full == other else 1) for full, other, a, b in sizes)
    left, right = (corner[common].nan_to_num(0, 0, 0) for corner in (ours.corner, theirs.corner))
    return float((left - right).norm() / torch.maximum(left.norm(), right.norm()).clamp(min=1e-6))


def first_departure(on_rank: list[Probe], alone: list[Probe], tolerance: float) -> Departure | None:
    counterparts = dict(_numbered(alone))
    running: list[Probe] = []
    for key, probe in _numbered(on_rank):
        if not probe.is_output:
            running.append(probe)
        gap = _gap(probe, counterparts.get(key))
        # BatchNorm is known to couple, and on large batches it moves a sample very little.
        is_batchnorm = probe.is_output and probe.kind == "batchnorm"
        if gap > (tolerance / 10 if is_batchnorm else tolerance):
            return _blame(probe, running, gap)
        if probe.is_output:
            while running and running.pop().module != probe.module:
                pass
    return None


def _blame(probe: Probe, running: list[Probe], gap: float) -> Departure:
    rows = probe.shape[0] if probe.shape else 0
    if loss := next((outer for outer in running if outer.kind == "loss"), None):
        return Departure(loss.module, "loss", gap, rows)
    if probe.is_output:
        return Departure(probe.module, probe.kind if probe.shape else "loss", gap, rows)
    if len(running) > 1:  # the enclosing module's own code made this input
        return Departure(running[-2].module, "", gap, rows)
    return Departure(probe.module, "input", gap, rows)


def first_local_batchnorm(on_rank: list[Probe]) -> Departure | None:
    """For batches whose samples cannot be lined up, so that no gap can be measured."""
    found = next((probe for probe in on_rank if probe.kind == "batchnorm" and probe.shape), None)
    return Departure(found.module, "batchnorm", math.nan, found.shape[0]) if found else None
