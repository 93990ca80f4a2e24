"""How one step wrote to a tensor, told from a few values of each of its rows and columns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ddp_guard.checks.queues.judges import Pattern, Write
from lightning_ddp_guard.taps import fingerprint
from lightning_ddp_guard.taps.memory import thinned

BYTES_A_DIMENSION = 1 << 19  # a smaller tensor is copied whole
MAX_BYTES_A_DIMENSION = 6 << 20  # for one value of each row
SHOWN_VALUES = 24


class Snapshot:
    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        self._digest, self._shape, self._dtype = fingerprint.digests([tensor]), tensor.shape, tensor.dtype
        self._widths = {
            dim: max(1, BYTES_A_DIMENSION // max(rows * size, 1))
            for dim, rows in enumerate(tensor.shape[:4])
            if rows * size <= MAX_BYTES_A_DIMENSION
        }
        self._rows = {dim: self._rows_of(tensor, dim).clone() for dim in self._widths}
        self.nbytes = sum(rows.nbytes for rows in self._rows.values())

    def _rows_of(self, tensor: Tensor, dim: int) -> Tensor:
        return thinned(tensor.detach(), self._widths[dim], keep=dim).movedim(dim, 0)

    def write_that_gave(self, after: Tensor, batch_sizes: Sequence[int]) -> Write:
        if fingerprint.digests([after]) == self._digest:
            return describe("none", after)
        if after.dim() != len(self._shape) or after.dtype != self._dtype:
            return describe("all", after)
        pairs = [
            (old.to(after.device), self._rows_of(after, dim))
            for dim, old in self._rows.items()
            if after.shape[:dim] + after.shape[dim + 1 :] == self._shape[:dim] + self._shape[dim + 1 :]
        ]
        shifted = next(filter(None, (_shifted_rows(old, new, batch_sizes) for old, new in pairs)), None)
        return shifted or _replaced_rows(pairs) or describe("all", after)


def describe(pattern: Pattern, written: Tensor) -> Write:
    shown: list[float] = []
    if written.is_floating_point():
        shown = thinned(written.detach(), SHOWN_VALUES).flatten().tolist()
    return Write(
        pattern,
        rows=0 if pattern in ("none", "all") else len(written),
        digest=fingerprint.combine(fingerprint.digests([written])),
        values=shown,
        precision=torch.finfo(written.dtype).eps if shown else 0,
    )


def _replaced_rows(pairs: Sequence[tuple[Tensor, Tensor]]) -> Write | None:
    """Along the dimension in which the smallest share changed."""
    smallest, written = 1.0, None
    for old, new in pairs:
        if old.shape == new.shape and old.numel():
            changed = ((old != new) & ~(old.isnan() & new.isnan())).reshape(len(old), -1).any(1)
            if 0 < (share := int(changed.count_nonzero()) / len(old)) < smallest:
                smallest, written = share, (new, changed)
    return None if written is None else describe("rows", written[0][written[1]])


def _shifted_rows(old: Tensor, new: Tensor, batch_sizes: Sequence[int]) -> Write | None:
    """A queue that is rebuilt as the old keys with new ones at either end, and may still be growing."""
    for rows in sorted({size * views for size in batch_sizes for views in range(1, 9)}):
        kept = len(new) - rows
        if 0 < kept <= len(old):
            for added, moved, source in ((new[:rows], new[rows:], old[:kept]), (new[kept:], new[:kept], old[-kept:])):
                # Rows that are all alike, as in a queue of zeros, match any shift.
                if torch.equal(moved, source) and (moved != moved[:1]).any():
                    return describe("shift" if len(old) == len(new) else "growth", added)
    return None
