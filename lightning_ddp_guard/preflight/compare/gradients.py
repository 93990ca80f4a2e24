"""How far two gradients are apart, tensor by tensor, and how far they may be."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ddp_guard.preflight.record.records import TensorKeys
from lightning_ddp_guard.preflight.record.store import DiskStore

_ONE_TENSOR = 4  # a single tensor is noisier than the whole gradient
_NOISE_MARGIN = 3
_SMALLEST_SHARE = 0.1  # of a typical entry: below it a tensor may be zero in theory, and all rounding


def tolerance(epsilon: float) -> float:
    """The relative error that is put down to rounding."""
    return {"bfloat16": 1.5e-2, "float16": 3e-3, "float32": 3e-5, "float64": 1e-6}[dtype_name(epsilon)]


def dtype_name(epsilon: float) -> str:
    if epsilon > 1e-5:
        return "bfloat16" if epsilon > 2e-3 else "float16"
    return "float32" if epsilon > 1e-10 else "float64"


def near(value: float, target: float) -> bool:
    return math.isclose(value, target, rel_tol=0.02)


def factor_text(factor: float, ranks: int) -> str:
    names = {1 / ranks: "1/N", ranks: "N", 1 / ranks**2: "1/N^2", ranks**2: "N^2"}
    known = next((name for value, name in names.items() if near(factor, value)), None)
    return f"{factor:.3g}" + (f" ({known}, for N = {ranks} ranks)" if known else "")


@dataclass(frozen=True)
class TensorDistance:
    """One tensor's gradient in two runs, as inner products. `gap` is the other run's minus the reference."""

    name: str
    size: int
    reference: float  # <reference, reference>
    gap: float  # <gap, gap>
    along: float  # <gap, reference>

    @property
    def factor(self) -> float:
        return 1 + self.along / self.reference if self.reference else 1.0

    def squared_distance(self, factor: float = 1.0) -> float:
        """From the other run's gradient to `factor` times the reference."""
        squared = self.gap - 2 * (factor - 1) * self.along + (factor - 1) ** 2 * self.reference
        return max(squared, 0.0) if math.isfinite(squared) else math.inf


def _flat(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def distances(store: DiskStore, reference: TensorKeys, other: TensorKeys) -> list[TensorDistance]:
    """A missing gradient counts as zero, which is what DDP makes of it on a rank that skips the tensor."""
    found = []
    for name in reference | other:
        ours, theirs = (_flat(store.tensor(side[name])) if name in side else None for side in (reference, other))
        size = max(len(tensor) for tensor in (ours, theirs) if tensor is not None)
        ours, theirs = (torch.zeros(size).double() if tensor is None else tensor for tensor in (ours, theirs))
        gap = theirs - ours if len(theirs) == len(ours) else torch.full_like(ours, math.inf)
        found.append(TensorDistance(name, size, float(ours @ ours), float(gap @ gap), float(gap @ ours)))
    return found


@dataclass(frozen=True)
class GradientComparison:
    """The ranks' gradient against one process's, for one optimizer step."""

    tensors: list[TensorDistance]
    tolerance: float
    repeated: list[TensorDistance] | None = None  # one process against itself, with slightly other weights
    other_noise: float = 0.0  # from the other steps

    @property
    def norm(self) -> float:
        return math.sqrt(sum(tensor.reference for tensor in self.tensors))

    def _relative(self, tensors: list[TensorDistance]) -> float:
        distance = math.sqrt(sum(tensor.squared_distance() for tensor in tensors))
        return distance / self.norm if self.norm else math.inf if distance else 0.0

    @property
    def error(self) -> float:
        return self._relative(self.tensors)

    @property
    def noise(self) -> float:
        return max(self._relative(self.repeated or []), self.other_noise)

    def outliers(self, factor: float = 1.0) -> list[TensorDistance]:
        """The tensors that are not `factor` times the reference."""
        typical = _SMALLEST_SHARE * self.norm / math.sqrt(max(1, sum(tensor.size for tensor in self.tensors)))
        noises = {tensor.name: math.sqrt(tensor.squared_distance()) for tensor in self.repeated or []}
        overall, found = self.noise, []
        for tensor in self.tensors:
            scale = max(math.sqrt(tensor.reference), typical * math.sqrt(tensor.size))
            noise = max(noises.get(tensor.name, 0.0), overall * scale)
            allowed = abs(factor) * (_ONE_TENSOR * self.tolerance * scale + _NOISE_MARGIN * noise)
            if math.sqrt(tensor.squared_distance(factor)) > allowed:
                found.append(tensor)
        return found

    @property
    def allowed(self) -> float:
        return self.tolerance + _NOISE_MARGIN * self.noise

    @property
    def differs(self) -> bool:
        return self.error > self.allowed or bool(self.outliers())

    def worst(self) -> list[TensorDistance]:
        return self.outliers() or [max(self.tensors, key=TensorDistance.squared_distance)]

    def constant_factor(self) -> float | None:
        """The one factor, if any, that explains every tensor that differs."""
        wrong = self.worst()
        reference = sum(tensor.reference for tensor in wrong)
        factor = 1 + sum(tensor.along for tensor in wrong) / reference if reference else 0.0
        if not math.isfinite(factor) or abs(factor) < 1e-6 or abs(factor - 1) < 2 * self.allowed:
            return None
        if sum(tensor.size for tensor in wrong) < 2:  # any two numbers differ by a factor
            return None
        residual = math.sqrt(sum(tensor.squared_distance(factor) for tensor in wrong) / reference)
        unexplained = {tensor.name for tensor in self.outliers(factor)} & {tensor.name for tensor in wrong}
        return None if unexplained or residual > _ONE_TENSOR * self.allowed * abs(factor) else factor
