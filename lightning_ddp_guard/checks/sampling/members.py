"""What a dataset holds, as one number for each of a bounded sample of its items. Only attributes are read."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import cast

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from lightning_ddp_guard.checks.sampling.chain import attributes_of
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.taps import loaders, memory

MAX_SAMPLED = 8192  # two such samples of the same million items still share about 67
VALUES_OF_A_ROW = 64
_MAX_DEPTH = 6
_ODD = np.uint64(0x9E3779B97F4A7C15)

Ids = NDArray[np.uint64]
Positions = NDArray[np.int64]
Rows = Tensor | np.ndarray
Column = Sequence[object] | Rows


class Members(Frozen):
    """Datasets of one size are sampled at the same positions."""

    ids: Ids
    size: int
    by_content: bool  # else they are positions in a dataset of which only the class and the length are known
    named: bool  # file names, or a cut of a larger dataset: not data that each rank might make up

    @property
    def coverage(self) -> float:
        return len(self.ids) / self.size

    def order_digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.ids.tobytes())

    def set_digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(np.sort(self.ids).tobytes())

    def some(self, count: int) -> list[int]:
        return np.unique(self.ids)[:count].tolist()

    def holds(self, ids: Sequence[int]) -> int:
        return int(np.isin(np.array(ids, dtype=np.uint64), self.ids).sum())


class _Items(Frozen):
    size: int
    ids_at: Callable[[Positions], Ids]
    by_content: bool = True
    named: bool = False

    def take(self, indices: Column) -> "_Items":
        def ids_at(positions: Positions) -> Ids:
            return self.ids_at(np.array([indices[place] for place in positions.tolist()], np.int64) % self.size)

        return _Items(len(indices), ids_at, self.by_content, named=True)

    @functools.cached_property
    def members(self) -> Members:
        return Members(self.ids_at(_positions(self.size)), self.size, self.by_content, self.named)


def _positions(size: int) -> Positions:
    if size <= MAX_SAMPLED:
        return np.arange(size)
    return np.unique(np.random.default_rng(size).integers(size, size=MAX_SAMPLED))


def members_of(dataset: object, picked: object = None) -> Members | None:
    """Of all its items, or of those whose indices are `picked`."""
    try:
        items = _items(dataset, 0)
        if items is not None and picked is not None:
            items = items.take(indices) if (indices := _as_column(picked)) is not None and len(indices) else None
        return items.members if items else None
    except Exception:  # an attribute that only looks like a column gives no evidence
        return None


def members_drawn_by(loader: object) -> Members | None:
    """Those of the dataset, or of the part that a `SubsetRandomSampler` picks."""
    if not loaders.is_sampled(loader):
        return None
    sampler = loaders.sampler_of(loader)
    inner = loaders.wrapped_sampler(sampler)
    return members_of(loader.dataset, attributes_of(sampler if inner is None else inner).get("indices"))


def _as_column(value: object) -> Column | None:
    """Indexing a subclass would run the user's code, and reading a mapped file would add its pages to the process."""
    if type(value) in (list, tuple, range):
        return cast(Sequence[object], value)
    if type(value) in (Tensor, np.ndarray) and isinstance(value, Tensor | np.ndarray) and value.ndim:
        return None if (isinstance(value, Tensor) and not value.is_cpu) or _is_mapped(value) else value
    return None


def _is_mapped(rows: Rows) -> bool:
    whole = getattr(rows, "_base" if isinstance(rows, Tensor) else "base", None)
    return memory.is_large_mapping(whole if isinstance(whole, Tensor | np.ndarray) else rows)


def _items(dataset: object, depth: int) -> _Items | None:
    size, attributes = len(cast(Sized, dataset)), attributes_of(dataset)
    if not size or depth > _MAX_DEPTH:
        return None
    if isinstance(dataset, ConcatDataset):
        return _joined(dataset.datasets, depth) or _by_position(dataset, size)
    inner: list[object] = [value for value in attributes.values() if isinstance(value, Dataset)]
    inner = inner or [attributes.get("dataset")]
    picked = _as_column(attributes.get("indices"))
    if inner[0] is not None and picked is not None and len(picked) == size:
        base = _items(inner[0], depth + 1)
        return base.take(picked) if base else None
    if len(inner) == 1 and loaders.length_of(inner[0]) == size:
        return _items(inner[0], depth + 1)
    return _by_column(dataset, size) or _by_position(dataset, size)


def _joined(datasets: Sequence[object], depth: int) -> _Items | None:
    if len(datasets) > 32:
        return None
    parts = [part for dataset in datasets if (part := _items(dataset, depth + 1)) and part.by_content]
    starts = [0, *itertools.accumulate(part.size for part in parts)]

    def ids_at(positions: Positions) -> Ids:
        ids = np.empty(len(positions), np.uint64)
        for part, start in zip(parts, starts):
            if (inside := (start <= positions) & (positions < start + part.size)).any():
                ids[inside] = part.ids_at(positions[inside] - start)
        return ids

    return _Items(starts[-1], ids_at, named=all(part.named for part in parts)) if len(parts) == len(datasets) else None


def _by_position(dataset: object, size: int) -> _Items:
    start = np.uint64(xxhash.xxh3_64_intdigest(f"{type(dataset).__name__} {size}".encode()))
    return _Items(size, lambda positions: _scrambled(positions.astype(np.uint64) + start), by_content=False)


def _by_column(dataset: object, size: int) -> _Items | None:
    attributes = attributes_of(dataset)
    tensors = attributes.get("tensors")
    for value in (dataset, *(tensors if type(tensors) is tuple else ()), *attributes.values()):
        column = _as_column(value)
        if column is not None and len(column) == size and (items := _column_items(column, attributes)):
            ids = items.members.ids
            if len(np.unique(ids)) >= 0.5 * len(ids):  # labels tell no items apart
                return items
    return None


def _column_items(column: Column, attributes: Mapping[str, object]) -> _Items | None:
    if isinstance(column, Tensor) or (isinstance(column, np.ndarray) and column.dtype.kind in "biuf"):
        return _Items(len(column), functools.partial(_row_ids, column)) if column.ndim > 1 else None
    first = _field(column[0])
    if isinstance(first, str | os.PathLike):
        # A bare name means something only together with its folder.
        roots = (
            [] if os.sep in str(first) else [str(v) for v in attributes.values() if isinstance(v, str | os.PathLike)]
        )
        seed = xxhash.xxh3_64_intdigest(repr(roots).encode(errors="replace"))
        return _Items(len(column), functools.partial(_item_ids, column, _name_bytes, seed), named=True)
    if isinstance(first, Tensor | np.ndarray) and _as_column(first) is not None:
        return _Items(len(column), functools.partial(_item_ids, column, _array_bytes, 0))
    return None


def _field(item: object) -> object:
    if isinstance(item, (list, tuple)):
        return item[0] if item else item
    return next(iter(item.values()), item) if isinstance(item, dict) else item


def _item_ids(column: Column, read: Callable[[object], bytes], seed: int, positions: Positions) -> Ids:
    ids = (xxhash.xxh3_64_intdigest(read(_field(column[place])), seed) for place in positions.tolist())
    return np.fromiter(ids, np.uint64, len(positions))


def _name_bytes(name: object) -> bytes:
    return str(name)[:1024].encode(errors="replace")


def _array_bytes(values: object) -> bytes:
    return _as_floats(memory.thinned(cast(Tensor, values), VALUES_OF_A_ROW)).tobytes()


def _as_floats(values: Rows) -> NDArray[np.float64]:
    return np.ascontiguousarray(values.detach().double().numpy() if isinstance(values, Tensor) else values, np.float64)


def _row_ids(rows: Rows, positions: Positions) -> Ids:
    thinned = memory.thinned(cast(Tensor, rows), VALUES_OF_A_ROW, keep=0)
    ids = []
    for part in np.array_split(positions, 8):
        words = _as_floats(thinned[part]).reshape(len(part), thinned[0].reshape(-1).shape[0]).view(np.uint64)
        ids.append(_scrambled(words + _scrambled(np.arange(words.shape[1], dtype=np.uint64))).sum(1))
    return np.concatenate(ids)


def _scrambled(values: Ids) -> Ids:
    for _ in range(2):
        values = values * _ODD
        values ^= values >> np.uint64(32)
    return values
