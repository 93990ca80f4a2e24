"""Looking into a batch of any type without running the user's code."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

MAX_LEAVES = 16
_MAX_DEPTH = 4
_SCALARS = (str, bytes, int, float, bool)

Leaf = Tensor | np.ndarray | Sequence[object]


def leaves(batch: object) -> dict[str, Leaf]:
    """The tensors, arrays and flat lists of a batch, by their path in it. Iterators are never advanced."""
    found: dict[str, Leaf] = {}
    try:
        for path, leaf in _walk(batch, "", 0):
            found[path] = leaf
            if len(found) == MAX_LEAVES:
                break
    except Exception:  # a container that cannot be read gives no evidence
        return {}
    return found


def _walk(value: object, path: str, depth: int) -> Iterator[tuple[str, Leaf]]:
    children: list[tuple[object, object]] = []
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield path, value
    elif isinstance(value, list | tuple):
        if value and all(type(item) in _SCALARS for item in value):
            yield path, value
        else:
            children = list(enumerate(value[:MAX_LEAVES]))
    elif isinstance(value, Mapping):
        children = [item for item, _ in zip(value.items(), range(4 * MAX_LEAVES))]
    elif not callable(value) and not isinstance(value, Iterator):
        children = _attributes(value)
    if depth < _MAX_DEPTH:
        for name, child in children:
            yield from _walk(child, f"{path}.{name}", depth + 1)


def _attributes(value: object) -> list[tuple[object, object]]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return list((getattr(value, "__dict__", None) or slots).items())[: 4 * MAX_LEAVES]


def leading_size(batch: object) -> int | None:
    """The length that most of a batch's leaves share."""
    sizes = [leaf.size(0) if isinstance(leaf, Tensor) else len(leaf) for leaf in leaves(batch).values()]
    return max(sizes, key=sizes.count) if sizes else None
