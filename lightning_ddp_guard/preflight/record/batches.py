"""Batches of any structure: looking inside them, and concatenating them where collation cannot be used."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import TypeGuard, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

_MAX_DEPTH = 8
_T = TypeVar("_T")


class Unjoinable(Exception):
    pass


def tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            yield torch.tensor(value.copy())
    elif depth < _MAX_DEPTH:
        for child in _children(value):
            yield from tensors_in(child, depth + 1)


def _children(value: object) -> Sequence[object]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, item.name, None) for item in dataclasses.fields(value)]
    return [] if callable(value) else list(getattr(value, "__dict__", {}).values())


def shapes_in(batch: object) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(batch)]


def starts_with(whole: object, part: object) -> bool:
    """Whether every tensor of `part` is the leading corner of its counterpart. Scalars are left out."""
    larger, smaller = list(tensors_in(whole)), list(tensors_in(part))
    if len(larger) > len(smaller) > 0:  # lists with a tensor for each sample, as in detection
        larger, smaller = larger[:1], smaller[:1]
    if [tensor.dim() for tensor in larger] != [tensor.dim() for tensor in smaller]:
        return False
    corners = ((a[tuple(map(slice, b.shape))], b) for a, b in zip(larger, smaller) if b.dim())
    return all(a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all()) for a, b in corners)


def concatenate(batches: Sequence[object]) -> object:
    """Join along the first dimension, which all tensors of a batch must share."""
    for batch in batches:
        if len({shape[0] for shape in shapes_in(batch) if shape}) != 1:
            raise Unjoinable("its tensors have no common first dimension")
    return _join(batches)


def _all_are(parts: Sequence[object], kind: type[_T]) -> TypeGuard[Sequence[_T]]:
    return all(isinstance(part, kind) for part in parts)


def _join(parts: Sequence[object]) -> object:
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise Unjoinable("its structure differs between ranks")
    if _all_are(parts, Tensor) and parts[0].ndim:
        _require_equal_rows([tuple(part.shape) for part in parts])
        return torch.cat(list(parts))
    if _all_are(parts, np.ndarray) and parts[0].ndim:
        _require_equal_rows([part.shape for part in parts])
        return np.concatenate(parts)
    if isinstance(first, MutableMapping):
        return _join_mappings(cast(Sequence[MutableMapping[object, object]], parts))
    if dataclasses.is_dataclass(first):
        return _join_fields(parts, [item.name for item in dataclasses.fields(first)])
    if isinstance(first, list | tuple):
        return _join_sequences(cast(Sequence[Sequence[object]], parts))
    if isinstance(first, Tensor | np.generic | str | int | float | None) and all(p == first for p in parts):
        return first
    raise _belongs_to_whole_batch(first)


def _belongs_to_whole_batch(value: object) -> Unjoinable:
    return Unjoinable(f"it holds a {type(value).__name__} that belongs to the batch as a whole")


def _require_equal_rows(shapes: Sequence[tuple[int, ...]]) -> None:
    if len({shape[1:] for shape in shapes}) > 1:
        raise Unjoinable(f"the ranks' shapes differ: {sorted(set(shapes))}")


def _join_mappings(parts: Sequence[MutableMapping[object, object]]) -> object:
    if any(part.keys() != parts[0].keys() for part in parts):
        raise _belongs_to_whole_batch(parts[0])
    joined = copy.copy(parts[0])
    for key in list(joined):
        joined[key] = _join([part[key] for part in parts])
    return joined


def _join_fields(parts: Sequence[object], names: Sequence[str]) -> object:
    joined = copy.copy(parts[0])
    for name in names:
        object.__setattr__(joined, name, _join([getattr(part, name) for part in parts]))
    return joined


def _join_sequences(parts: Sequence[Sequence[object]]) -> object:
    kind: Callable[..., object] = type(parts[0])
    if not shapes_in(parts[0]):  # names or ids, one for each sample
        return kind(item for part in parts for item in part)
    if len({len(part) for part in parts}) > 1:
        raise Unjoinable("its structure differs between ranks")
    columns = [_join(column) for column in zip(*parts)]
    return kind(*columns) if hasattr(kind, "_fields") else kind(columns)
