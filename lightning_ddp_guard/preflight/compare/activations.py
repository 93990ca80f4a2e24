"""The first module whose input or output differs between two runs."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lightning_ddp_guard.preflight.record.records import ActivationSample


@dataclass(frozen=True)
class LayerDifference:
    """Where rank 0's first sample stops being what it is in one process."""

    module: str
    kind: str  # as in ActivationSample, or "input": in the step's own code, ahead of `module`
    gap: float
    rows: int


def _numbered(activations: list[ActivationSample]) -> Iterator[tuple[tuple[str, bool, int], ActivationSample]]:
    calls: Counter[tuple[str, bool]] = Counter()
    for activation in activations:
        calls[activation.module, activation.is_output] += 1
        yield (activation.module, activation.is_output, calls[activation.module, activation.is_output]), activation


def _gap(ours: ActivationSample, theirs: ActivationSample | None) -> float:
    if theirs is None or ours.corner is None or theirs.corner is None or len(ours.shape) != len(theirs.shape):
        return 0.0
    if not ours.corner.numel() or not theirs.corner.numel():
        return 0.0
    # A dimension whose size differs is the batch or is padded: only its first entry surely corresponds.
    sizes = zip(ours.shape, theirs.shape, ours.corner.shape, theirs.corner.shape)
    common = tuple(slice(min(a, b) if full == other else 1) for full, other, a, b in sizes)
    left, right = (corner[common].nan_to_num(0, 0, 0) for corner in (ours.corner, theirs.corner))
    return float((left - right).norm() / torch.maximum(left.norm(), right.norm()).clamp(min=1e-6))


def first_difference(
    on_rank: list[ActivationSample], one_process: list[ActivationSample], tolerance: float
) -> LayerDifference | None:
    counterparts = dict(_numbered(one_process))
    running: list[ActivationSample] = []
    for key, activation in _numbered(on_rank):
        if not activation.is_output:
            running.append(activation)
        gap = _gap(activation, counterparts.get(key))
        # BatchNorm is known to couple, and on large batches it moves a sample very little.
        is_batchnorm = activation.is_output and activation.kind == "batchnorm"
        if gap > (tolerance / 10 if is_batchnorm else tolerance):
            return _blame(activation, running, gap)
        if activation.is_output:
            while running and running.pop().module != activation.module:
                pass
    return None


def _blame(activation: ActivationSample, running: list[ActivationSample], gap: float) -> LayerDifference:
    rows = activation.shape[0] if activation.shape else 0
    if loss := next((outer for outer in running if outer.kind == "loss"), None):
        return LayerDifference(loss.module, "loss", gap, rows)
    if activation.is_output:
        return LayerDifference(activation.module, activation.kind if activation.shape else "loss", gap, rows)
    if len(running) > 1:  # the enclosing module's own code made this input
        return LayerDifference(running[-2].module, "", gap, rows)
    return LayerDifference(activation.module, "input", gap, rows)


def first_local_batchnorm(on_rank: list[ActivationSample]) -> LayerDifference | None:
    """For batches whose samples cannot be lined up, so that no gap can be measured."""
    found = next((activation for activation in on_rank if activation.kind == "batchnorm" and activation.shape), None)
    return LayerDifference(found.module, "batchnorm", math.nan, found.shape[0]) if found else None
