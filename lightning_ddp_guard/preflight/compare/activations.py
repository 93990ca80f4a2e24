"""The first module whose input or output differs between two runs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.preflight.record.observations import ActivationSample


@dataclass(frozen=True)
class LayerDifference:
    """Where a sample stops being on its rank what it is in one process."""

    module: str
    kind: str  # as in ActivationSample, or "input": in the step's own code, ahead of `module`
    line: Line | None
    rows: int
    gap: float = math.nan
    rank: int = 0


def _numbered(activations: list[ActivationSample]) -> Iterator[tuple[tuple[str, bool, int], ActivationSample]]:
    calls: Counter[tuple[str, bool]] = Counter()
    for activation in activations:
        calls[activation.module, activation.is_output] += 1
        yield (activation.module, activation.is_output, calls[activation.module, activation.is_output]), activation


def _corner_gap(ours: ActivationSample, theirs: ActivationSample) -> float:
    if ours.corner is None or theirs.corner is None or not ours.corner.numel() or not theirs.corner.numel():
        return 0.0
    # A dimension whose size differs is the batch or is padded: only its first entry surely corresponds.
    sizes = zip(ours.shape, theirs.shape, ours.corner.shape, theirs.corner.shape)
    common = tuple(slice(min(a, b) if full == other else 1) for full, other, a, b in sizes)
    left, right = (corner[common].nan_to_num(0, 0, 0) for corner in (ours.corner, theirs.corner))
    return float((left - right).norm() / torch.maximum(left.norm(), right.norm()).clamp(min=1e-6))


def _sample_gap(ours: ActivationSample, theirs: ActivationSample, samples: tuple[int, int] | None) -> float:
    """From the rank's worst sample to the nearest in one process, since a step may sort or stack its samples.

    `samples` has the sizes of the two batches, if they are padded at the end where they are padded at all.
    """
    differing = [dim for dim, (a, b) in enumerate(zip(ours.shape, theirs.shape)) if a != b]
    if len(differing) == 1:
        dim, sides = differing[0], (ours.rows, theirs.rows)
    elif differing == [0, 1] and samples in (sizes := list(zip(ours.shape, theirs.shape))[:2]):
        dim, sides = sizes.index(samples), (ours.first_positions, theirs.first_positions)
    else:
        return 0.0
    if dim not in sides[0] or dim not in sides[1] or ours.shape[dim] > theirs.shape[dim]:
        return 0.0
    left, right = (side[dim].double() for side in sides)
    typical = max(ours.norm / math.sqrt(len(left)), float(left.norm(dim=1).mean()), 1e-6)
    return float(torch.cdist(left, right).amin(1).max()) / typical


def first_difference(
    on_ranks: Sequence[list[ActivationSample]],
    one_process: list[ActivationSample],
    tolerance: float,
    samples: tuple[int, int] | None,
    reordered: bool,
) -> LayerDifference | None:
    """With `reordered`, rank 0's batch is not the leading corner of the joined one."""
    counterparts, ranks = dict(_numbered(one_process)), [dict(_numbered(activations)) for activations in on_ranks]
    running: list[ActivationSample] = []
    for key, activation in ranks[0].items():
        if not activation.is_output:
            running.append(activation)
        if (theirs := counterparts.get(key)) and len(theirs.shape) == len(activation.shape):
            gaps = [_sample_gap(own[key], theirs, None if reordered else samples) if key in own else 0 for own in ranks]
            gaps[0] = max(gaps[0], 0 if reordered else _corner_gap(activation, theirs))
            # BatchNorm is known to couple, and on large batches it moves a sample very little.
            is_batchnorm = activation.is_output and activation.kind == "batchnorm"
            if max(gaps) > (tolerance / 10 if is_batchnorm else tolerance):
                blamed, kind = _blame(activation, running)
                rows = activation.shape[0] if activation.shape else 0
                return LayerDifference(blamed.module, kind, blamed.line, rows, max(gaps), gaps.index(max(gaps)))
        if activation.is_output:
            while running and running.pop().module != activation.module:
                pass
    return None


def _blame(activation: ActivationSample, running: list[ActivationSample]) -> tuple[ActivationSample, str]:
    if loss := next((outer for outer in running if outer.kind == "loss"), None):
        return loss, "loss"
    if activation.is_output:
        return activation, activation.kind if activation.shape else "loss"
    if len(running) > 1:  # the enclosing module's own code made this input
        return running[-2], ""
    return activation, "input"


def first_local_batchnorm(on_rank: list[ActivationSample]) -> LayerDifference | None:
    """For batches whose samples cannot all be lined up, so that a gap may not be measured."""
    found = next((activation for activation in on_rank if activation.kind == "batchnorm" and activation.shape), None)
    return LayerDifference(found.module, "batchnorm", found.line, found.shape[0]) if found else None
