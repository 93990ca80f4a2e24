"""A model's buffers and tensor attributes, and how one step wrote to them."""

from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.compat.layers import NormWithStatistics
from lightning_ddp_guard.runtime import fingerprint

MAX_ATTRIBUTE_BYTES = 256 << 20  # anything larger is data


@dataclass(frozen=True)
class Held:
    tensor: Tensor
    is_buffer: bool
    owner: type[nn.Module]

    @property
    def libraries(self) -> set[str]:
        return {cls.__module__.partition(".")[0] for cls in self.owner.__mro__}


def held_state(model: nn.Module) -> dict[str, Held]:
    """Looked up afresh each time, since buffers may be made late or rebound."""
    found, ignored = {}, ddp.ignored_names(model)
    for prefix, module in model.named_modules():
        if isinstance(module, NormWithStatistics | Metric) or type(module).__module__.startswith("torch.ao."):
            continue
        attributes = [
            (name, value)
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and not value.requires_grad and name != "_example_input_array"
        ]
        for is_buffer, tensors in ((True, module.named_buffers(recurse=False)), (False, attributes)):
            for name, tensor in tensors:
                name = f"{prefix}.{name}".lstrip(".")
                if name not in ignored and _is_dense(tensor) and (is_buffer or tensor.nbytes <= MAX_ATTRIBUTE_BYTES):
                    found[name] = Held(tensor, is_buffer, type(module))
    return found


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def counts_ranks(tensor: Tensor) -> bool:
    """Whether this looks like the labels or mask of a gathered batch, which differ by design."""
    if tensor.dtype == torch.bool or not tensor.numel():
        return True
    if tensor.is_floating_point() or tensor.is_complex():
        return False
    return len(tensor.flatten().long().diff().unique()) <= 2


class Write(TypedDict):
    shape: str  # "none", "rows", "shift", "growth" or "all"
    rows: int
    digest: str  # of what was written


def describe_write(before: Tensor | None, after: Tensor, batch_sizes: list[int]) -> Write:
    if before is not None and before.dim() == after.dim() and before.dtype == after.dtype:
        before = before.to(after.device)
        if before.shape == after.shape:
            changed = (before != after) & ~(before.isnan() & after.isnan())
            if not changed.any():
                return {"shape": "none", "rows": 0, "digest": ""}
            replaced = _replaced_rows(changed, after)
        else:
            replaced = None
        if written := _shifted_rows(before, after, batch_sizes) or replaced:
            return written
    return _write("all", 0, after)


def _write(shape: str, rows: int, written: Tensor) -> Write:
    return {"shape": shape, "rows": rows, "digest": fingerprint.combine(fingerprint.digests([written]))}


def _replaced_rows(changed: Tensor, after: Tensor) -> Write | None:
    """Along the dimension in which the smallest share changed."""
    best: tuple[float, int, Tensor] | None = None
    for dim in range(after.dim()):
        rows = changed.movedim(dim, 0).reshape(after.shape[dim], -1).any(1)
        if (share := float(rows.float().mean())) < (best[0] if best else 1):
            best = share, dim, rows
    if best is None:
        return None
    _, dim, rows = best
    return _write("rows", int(rows.sum()), after.movedim(dim, 0)[rows])


def _shifted_rows(before: Tensor, after: Tensor, batch_sizes: list[int]) -> Write | None:
    """A queue that is rebuilt as the old keys with new ones at either end, and may still be growing."""
    for dim in range(after.dim()):
        old, new = before.movedim(dim, 0), after.movedim(dim, 0)
        if old.shape[1:] != new.shape[1:]:
            continue
        shape = "shift" if len(old) == len(new) else "growth"
        for rows in sorted({size * views for size in batch_sizes for views in range(1, 9)}):
            kept = len(new) - rows
            if not 0 < kept <= len(old):
                continue
            for added, moved, source in (
                (new[:rows], new[rows:], old[:kept]),
                (new[kept:], new[:kept], old[-kept:]),
            ):
                # Rows that are all alike, as in a queue of zeros, match any shift.
                if torch.equal(moved, source) and (moved != moved[:1]).any():
                    return _write(shape, rows, added)
    return None
