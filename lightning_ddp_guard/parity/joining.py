"""Batches of any structure: looking inside them, and concatenating them where collation cannot be used."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAX_DEPTH = 8


class Unjoinable(Exception):
    pass


def tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            yield torch.tensor(value.copy())
    elif depth < _MAX_DEPTH:
        for child in _children(value):
            yield from tensors_in(child, depth + 1)


def _children(value: Any) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, item.name, None) for item in dataclasses.fields(value)]
    return [] if callable(value) else list(getattr(value, "__dict__", {}).values())


def shapes_in(batch: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(batch)]


def starts_with(whole: Any, part: Any) -> bool:
    """Whether every tensor of `part` is the leading corner of its counterpart. Scalars are left out."""
    larger, smaller = list(tensors_in(whole)), list(tensors_in(part))
    if len(larger) > len(smaller) > 0:  # lists with a tensor for each sample, as in detection
        larger, smaller = larger[:1], smaller[:1]
    if [tensor.dim() for tensor in larger] != [tensor.dim() for tensor in smaller]:
        return False
    corners = ((a[tuple(map(slice, b.shape))], b) for a, b in zip(larger, smaller) if b.dim())
    return all(a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all()) for a, b in corners)


def concatenate(batches: Sequence[Any]) -> Any:
    """Join along the first dimension, which all tensors of a batch must share."""
    for batch in batches:
        if len({shape[0] for shape in shapes_in(batch) if shape}) != 1:
            raise Unjoinable("its tensors have no common first dimension")
    return _join(batches)


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise Unjoinable("its structure differs between ranks")
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if len({part.shape[1:] for part in parts}) > 1:
            raise Unjoinable(f"the ranks' shapes differ: {sorted({tuple(part.shape) for part in parts})}")
        return torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    if isinstance(first, MutableMapping) and all(part.keys() == first.keys() for part in parts):
        joined = copy.copy(first)
        for key in list(first):
            joined[key] = _join([part[key] for part in parts])
        return joined
    if dataclasses.is_dataclass(first):
        record = copy.copy(first)
        for item in dataclasses.fields(first):
            object.__setattr__(record, item.name, _join([getattr(part, item.name) for part in parts]))
        return record
    if isinstance(first, list | tuple):
        return _join_sequences(parts)
    if isinstance(first, Tensor | np.generic | str | int | float | None) and all(p == first for p in parts):
        return first
    raise Unjoinable(f"it holds a {type(first).__name__} that belongs to the batch as a whole")


def _join_sequences(parts: Sequence[Any]) -> Any:
    kind = type(parts[0])
    if not shapes_in(parts[0]):  # names or ids, one for each sample
        return kind(item for part in parts for item in part)
    if len({len(part) for part in parts}) > 1:
        raise Unjoinable("its structure differs between ranks")
    columns = [_join(column) for column in zip(*parts)]
    return kind(*columns) if hasattr(kind, "_fields") else kind(columns)
