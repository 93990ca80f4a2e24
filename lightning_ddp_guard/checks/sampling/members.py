"""What a dataset holds, as one number an item, read from its attributes without loading anything."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from lightning_ddp_guard.compat import loaders

MAX_NAMES = 1_000_000
MAX_ROWS = 200_000
VALUES_OF_A_ROW = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)
_ROWS_AT_ONCE = 4096

Ids = NDArray[np.uint64]


@dataclass(frozen=True)
class Members:
    ids: Ids
    by_content: bool  # else they are positions in a dataset of which only the class and the length are known
    named: bool = False  # file names, or a cut of a larger dataset: not data that each rank might make up

    def take(self, indices: Any) -> "Members":
        return Members(self.ids[np.asarray(indices, dtype=np.int64)], self.by_content, True)

    def summary(self) -> dict[str, Any]:
        return {
            "order": xxhash.xxh3_64_hexdigest(self.ids.tobytes()),
            "items": int(self.ids.sum()),
            "by_content": self.by_content,
        }

    def sample(self, count: int) -> list[int]:
        """The same items on every rank that has them."""
        return sorted(set(np.sort(self.ids)[: 4 * count].tolist()))[:count]

    def holds(self, ids: list[int]) -> int:
        return int(np.isin(np.array(ids, dtype=np.uint64), self.ids).sum())


def members_of(dataset: Any) -> Members | None:
    try:
        return _members(dataset, 0)
    except Exception:  # an attribute that only looks like a column gives no evidence
        return None


def members_drawn_by(loader: Any) -> Members | None:
    """Those of the dataset, or of the part that a `SubsetRandomSampler` picks."""
    if loaders.is_stream(loader) or (members := members_of(loader.dataset)) is None:
        return None
    sampler = loaders.sampler_of(loader)
    picked = getattr(loaders.wrapped_sampler(sampler) or sampler, "indices", None)
    try:
        return members if picked is None else members.take(picked)
    except (TypeError, ValueError, IndexError):
        return None


def _members(dataset: Any, depth: int) -> Members | None:
    size, attributes = len(dataset), getattr(dataset, "__dict__", {})
    if not 0 < size <= MAX_NAMES or depth > 6:
        return None
    if isinstance(dataset, ConcatDataset):
        parts = [part for child in dataset.datasets if (part := _members(child, depth + 1)) and part.by_content]
        if len(parts) == len(dataset.datasets):
            return Members(np.concatenate([part.ids for part in parts]), True, all(part.named for part in parts))
        return _by_position(dataset)
    inner: list[Any] = [value for value in attributes.values() if isinstance(value, Dataset)] or [
        attributes.get("dataset")
    ]
    picked = attributes.get("indices")
    if picked is not None and len(picked) == size and inner[0] is not None:
        base = _members(inner[0], depth + 1)
        return base.take(picked) if base else None
    if len(inner) == 1 and inner[0] is not None and len(inner[0]) == size:
        return _members(inner[0], depth + 1)
    columns = (
        [dataset]
        if isinstance(dataset, list | tuple | Tensor | np.ndarray)
        else [*attributes.get("tensors", ()), *attributes.values()]
    )
    for column in columns:
        if (
            isinstance(column, list | tuple | Tensor | np.ndarray)
            and getattr(column, "ndim", 1) > 0
            and len(column) == size
        ):
            found = _column(column, attributes)
            if (
                found is not None and np.count_nonzero(np.diff(np.sort(found.ids))) + 1 >= 0.5 * size
            ):  # labels tell no items apart
                return found
    return _by_position(dataset)


def _by_position(dataset: Any) -> Members:
    start = np.uint64(xxhash.xxh3_64_intdigest(f"{type(dataset).__name__} {len(dataset)}".encode()))
    return Members(_scrambled(np.arange(len(dataset), dtype=np.uint64) + start), by_content=False)


def _scrambled(values: Ids) -> Ids:
    for _ in range(2):
        values = values * _ODD
        values ^= values >> np.uint64(32)
    return values


def _column(column: Any, attributes: dict[str, Any]) -> Members | None:
    if isinstance(column, Tensor) or (isinstance(column, np.ndarray) and column.dtype.kind in "biuf"):
        on_host = column.is_cpu if isinstance(column, Tensor) else not isinstance(column, np.memmap)
        return Members(_rows(column), True) if column.ndim > 1 and on_host and len(column) <= MAX_ROWS else None
    first = _field(column[0])
    if isinstance(first, str | os.PathLike):
        # A bare name means something only together with its folder.
        roots = (
            [str(v) for v in attributes.values() if isinstance(v, str | os.PathLike)]
            if os.sep not in str(first)
            else []
        )
        seed = xxhash.xxh3_64_intdigest(repr(roots).encode(errors="replace"))
        names = (xxhash.xxh3_64_intdigest(str(_field(item))[:1024].encode(errors="replace"), seed) for item in column)
        return Members(np.fromiter(names, np.uint64, len(column)), True, named=True)
    if isinstance(first, Tensor | np.ndarray) and first.ndim and len(column) <= MAX_ROWS // 10:
        rows = (xxhash.xxh3_64_intdigest(_thinned(_field(item)[None]).tobytes()) for item in column)
        return Members(np.fromiter(rows, np.uint64, len(column)), True)
    return None


def _field(item: Any) -> Any:
    fields = list(item.values()) if isinstance(item, dict) else item
    return fields[0] if isinstance(fields, list | tuple) and fields else item


def _thinned(rows: Any) -> NDArray[Any]:
    flat = rows.reshape(len(rows), -1)
    flat = flat[:, :: max(1, flat.shape[1] // VALUES_OF_A_ROW) | 1]
    return flat.detach().to(torch.float64).numpy() if isinstance(flat, Tensor) else np.asarray(flat, np.float64)


def _rows(column: Any) -> Ids:
    parts = []
    step = max(1, min(_ROWS_AT_ONCE, (1 << 22) // max(1, int(np.prod(column.shape[1:])))))
    for start in range(0, len(column), step):
        words = np.ascontiguousarray(_thinned(column[start : start + step])).view(np.uint64)
        parts.append(_scrambled(words + _scrambled(np.arange(words.shape[1], dtype=np.uint64))).sum(1))
    return np.concatenate(parts)
