"""Digests of the samples in a batch. No sample is kept or sent."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from lightning_ddp_guard.taps import batches

MAX_ROW_VALUES = 1 << 14
_PATTERN = 6
_PATTERNS_NEEDED = 24


class Leaf(NamedTuple):
    digest: int
    tag: int | None  # the value of a whole number, or the digest of a text: what augmentation leaves alone
    is_number: bool = False


Sample = dict[str, Leaf]


def samples_of(batch: object, size: int | None, rows: Sequence[int]) -> list[Sample]:
    """The chosen rows, leaf by leaf. A batch without rows counts as one sample. Device tensors are left out."""
    leaves = {path: leaf for path, leaf in batches.leaves(batch).items() if _readable(leaf)}
    by_row = {path: leaf for path, leaf in leaves.items() if len(leaf) == size}
    if not by_row:
        return [{path: _leaf(leaf) for path, leaf in leaves.items()}] if leaves and 0 in rows else []
    return [{path: _leaf(leaf[row]) for path, leaf in by_row.items()} for row in rows]


def _readable(leaf: batches.Leaf) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.is_cpu and leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)
    return not isinstance(leaf, np.ndarray) or not leaf.dtype.hasobject


def _bytes(values: Tensor | np.ndarray) -> bytes:
    """Of a bounded part. A checkpoint holds digests of these, so the stride is part of its format."""
    flat = (values.detach().as_subclass(Tensor) if isinstance(values, Tensor) else values).reshape(-1)
    flat = flat[:: (len(flat) // MAX_ROW_VALUES) | 1]
    if isinstance(flat, Tensor):
        flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat).view(torch.uint8).numpy()
    return flat.tobytes()


def _leaf(value: object) -> Leaf:
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) != 1:
        return Leaf(xxhash.xxh3_64_intdigest(_bytes(value)), None)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = (value.as_subclass(Tensor) if isinstance(value, Tensor) else value).item()
    digest = xxhash.xxh3_64_intdigest(repr(value).encode(errors="replace"))
    if isinstance(value, int):
        return Leaf(digest, value, is_number=True)
    return Leaf(digest, digest if isinstance(value, str | bytes) else None)


def varying_leaves(samples: Sequence[Sample]) -> list[str]:
    paths = dict.fromkeys(path for sample in samples for path in sample)
    return [path for path in paths if len({sample.get(path) for sample in samples}) > 1]


def telling_leaves(samples: Sequence[Sample], indices: Sequence[int | None]) -> list[str]:
    """The labels and ids that two different datasets would not share by design.

    Counters, sorted labels, round-robin classes and functions of the index are all too regular to tell.
    """
    return [path for path in varying_leaves(samples) if _tells([sample.get(path) for sample in samples], indices)]


def _tells(leaves: Sequence[Leaf | None], indices: Sequence[int | None]) -> bool:
    tags = [leaf.tag for leaf in leaves if leaf is not None and leaf.tag is not None]
    if len(tags) < len(leaves):
        return False
    if not all(leaf is not None and leaf.is_number for leaf in leaves):
        return _is_irregular(tags)
    known = sorted((index, tag) for index, tag in zip(indices, tags) if index is not None)
    if len(known) == len(tags):
        tags, span = [tag for _, tag in known], max(tags) - min(tags) + 1
        if tags == sorted(tags) or len({(tag - index) % span for index, tag in known}) == 1:
            return False
    return _is_irregular([b - a for a, b in itertools.pairwise(tags)])


def _is_irregular(values: Sequence[int]) -> bool:
    return len({tuple(values[i : i + _PATTERN]) for i in range(len(values) - _PATTERN + 1)}) >= _PATTERNS_NEEDED


def signature(sample: Sample, paths: Sequence[str]) -> int:
    """48 bits, which JSON carries briefly."""
    return hash(tuple(sample[path].digest if path in sample else 0 for path in paths)) & (1 << 48) - 1
