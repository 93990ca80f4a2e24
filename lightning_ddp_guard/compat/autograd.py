"""Reading a loss's graph. It is passive: nothing is intercepted, and nothing is recomputed."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

TOP = 4


def nodes(root: Any, limit: int) -> Iterator[Any]:
    """Up to `limit` nodes, nearest to the loss first."""
    seen, queue = {root}, [root]
    for node in queue:
        yield node
        for child in children(node):
            if child is not None and child not in seen and len(seen) < limit:
                seen.add(child)
                queue.append(child)


def top_of(node: Any) -> tuple[type, ...]:
    """The kinds of the first few nodes, along first inputs, without the leaf."""
    kinds: list[type] = []
    while node is not None and len(kinds) < TOP and (edges := node.next_functions):
        kinds.append(type(node))
        node = edges[0][0]
    return tuple(kinds)


def children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions]


def kind(node: Any) -> str:
    """`Mean` for `MeanBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def is_custom(node: Any) -> bool:
    """A hand-written Function, a reentrant checkpoint or a compiled region: its inside cannot be seen."""
    return isinstance(node, BackwardCFunction)


def is_ddp_output(node: Any) -> bool:
    """DDP passes a forward's outputs through this node when it looks for unused parameters."""
    return kind(node) == "_DDPSink"


def is_opaque(node: Any) -> bool:
    return is_custom(node) and not is_ddp_output(node)


def saved(node: Any, name: str) -> Any:
    """A value that the node kept, or None where reading it could recompute a checkpointed region."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # freed, or changed in place; the backward pass will say so itself
        return None


def saved_tensors(node: Any) -> Iterator[Tensor]:
    for name in dir(node):
        if name.startswith("_raw_saved_") and isinstance(value := saved(node, name[11:]), Tensor):
            yield value
