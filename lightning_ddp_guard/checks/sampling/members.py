"""What a dataset holds, as one number for each of a bounded sample of its items. Only attributes are read."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from numbers import Integral
from typing import cast

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from lightning_ddp_guard.checks.sampling.chain import attributes_of
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.taps import loaders, memory
from lightning_ddp_guard.taps.patches import private

MAX_SAMPLED = 8192  # two such samples of the same million items still share about 67
VALUES_OF_A_ROW = 64
MAX_FRAME_ROWS = 1 << 20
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
    context: str = ""  # where two sets differ in this, equal ids need not be the same item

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
    context: str = ""

    def take(self, indices: Column) -> "_Items":
        def ids_at(positions: Positions) -> Ids:
            return self.ids_at(np.array([indices[place] for place in positions.tolist()], np.int64) % self.size)

        return _Items(len(indices), ids_at, self.by_content, True, self.context)

    @functools.cached_property
    def members(self) -> Members:
        return Members(self.ids_at(_positions(self.size)), self.size, self.by_content, self.named, self.context)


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
    if _is_frame(dataset):
        return _by_column(dataset, size) or _by_position(dataset, size)
    if isinstance(dataset, ConcatDataset):
        return _joined(dataset.datasets, depth) or _by_position(dataset, size)
    if (rows := getattr(attributes.get("_indices"), "table", None)) is not None:  # a cut of a Hugging Face dataset
        return _by_position(dataset, len(cast(Sized, attributes["_data"]))).take(rows.column(0).to_numpy())
    inner = _inner_datasets(attributes)
    for whole, picked in _cuts(attributes, inner, size):
        if base := _items(whole, depth + 1):
            return base.take(picked)
    lengths = set(map(loaders.length_of, inner))
    if lengths == {size}:
        return _items(inner[0], depth + 1)
    return _by_column(dataset, size) or _by_position(dataset, size)


def _inner_datasets(attributes: Mapping[str, object]) -> list[object]:
    """Other libraries' datasets need not derive from torch's."""
    inner: list[object] = [value for value in attributes.values() if isinstance(value, Dataset)]
    alike = (value for name, value in attributes.items() if name == "dataset" or "_data" in attributes_of(value))
    return inner or [value for value in alike if hasattr(type(value), "__len__") and not _is_frame(value)]


def _cuts(attributes: Mapping[str, object], inner: Sequence[object], size: int) -> Iterator[tuple[object, Column]]:
    """A dataset or a column that may be the whole, with the indices that pick this dataset from it."""
    columns = {name: column for name, value in attributes.items() if (column := _as_column(value)) is not None}
    wholes = [*inner, *(value for value in attributes.values() if _is_frame(value)), *columns.values()]
    for name, picked in columns.items():
        some = (
            [picked[place] for place in _positions(size)[:: max(1, size // 64)][:64].tolist()]
            if len(picked) == size
            else []
        )
        if (
            some
            and all(map(_is_whole_number, some))
            and (name == "indices" or len({int(cast(int, i)) for i in some}) == len(some))
        ):
            longer = (whole for whole in wholes if (loaders.length_of(whole) or 0) > max(size, *cast(list[int], some)))
            yield from ((whole, picked) for whole in (*(inner[:1] if name == "indices" else ()), *longer))


def _is_whole_number(value: object) -> bool:
    return isinstance(value, Integral) or (
        isinstance(value, Tensor) and not value.ndim and not value.is_floating_point()
    )


def _is_frame(value: object) -> bool:
    return type(value).__module__.startswith("pandas") and type(value).__name__ in ("DataFrame", "Series")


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
    """By its length alone, since the copy for validation may be of another class."""
    start = np.uint64(xxhash.xxh3_64_intdigest(str(size).encode()))
    return _Items(
        size, lambda places: _scrambled(places.astype(np.uint64) + start), False, context=type(dataset).__name__
    )


def _candidate_columns(dataset: object) -> Iterator[object]:
    for value in (dataset, *attributes_of(dataset).values()):
        if _is_frame(value):
            yield from _frame_columns(value)
        elif type(value) is dict or (type(value) is tuple and value is attributes_of(dataset).get("tensors")):
            yield from itertools.islice(value.values() if isinstance(value, dict) else value, 16)
        else:
            yield value


def _frame_columns(frame: object) -> Iterator[np.ndarray]:
    """Its first columns, and then its first numbers as rows."""
    table = private(frame, "to_frame")() if type(frame).__name__ == "Series" else frame
    columns = [
        column.to_numpy()
        for _, column in itertools.islice(private(table, "items")(), 8)
        if len(column) <= MAX_FRAME_ROWS
    ]
    yield from columns
    yield from [np.stack(numbers, 1)] if len(numbers := [c for c in columns if c.dtype.kind in "biuf"]) > 1 else []


def _by_column(dataset: object, size: int) -> _Items | None:
    for value in _candidate_columns(dataset):
        column = _as_column(value)
        if column is not None and len(column) == size and (items := _column_items(column, attributes_of(dataset))):
            ids = items.members.ids
            if len(np.unique(ids)) >= 0.5 * len(ids):  # labels tell no items apart
                return items
    return None


def _column_items(column: Column, attributes: Mapping[str, object]) -> _Items | None:
    if isinstance(column, Tensor) or (isinstance(column, np.ndarray) and column.dtype.kind in "biuf"):
        return _Items(len(column), functools.partial(_row_ids, column)) if column.ndim > 1 else None
    first = _field(column[0])
    if isinstance(first, str | os.PathLike):
        # A bare name means something only together with its folder, which other text may pick too.
        texts = (
            [] if os.sep in str(first) else [str(v) for v in attributes.values() if isinstance(v, str | os.PathLike)]
        )
        seed = xxhash.xxh3_64_intdigest(repr([text for text in texts if os.sep in text]).encode(errors="replace"))
        return _Items(len(column), functools.partial(_item_ids, column, _name_bytes, seed), True, True, repr(texts))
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
