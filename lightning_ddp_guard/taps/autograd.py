"""Reading a loss's graph. It is passive: nothing is intercepted, and nothing is recomputed."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

TOP = 4
_LEAF = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def nodes(root: Node, limit: int) -> Iterator[Node]:
    """Up to `limit` nodes, nearest to the loss first."""
    seen, queue = {root}, [root]
    for node in queue:
        yield node
        for child in children(node):
            if child is not None and child not in seen and len(seen) < limit:
                seen.add(child)
                queue.append(child)


def top_of(node: Node | None) -> tuple[type, ...]:
    """The kinds of the first few nodes, along first inputs that are no leaves."""
    kinds: list[type] = []
    while node is not None and len(kinds) < TOP and (edges := node.next_functions):
        kinds.append(type(node))
        node = edges[type(edges[0][0]) is _LEAF and len(edges) > 1][0]
    return tuple(kinds)


def children(node: Node) -> list[Node | None]:
    return [child for child, _ in node.next_functions]


def kind(node: Node | None) -> str:
    """`Mean` for `MeanBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def is_custom(node: Node) -> bool:
    """A hand-written Function, a reentrant checkpoint or a compiled region: its inside cannot be seen."""
    return isinstance(node, BackwardCFunction)


def is_ddp_output(node: Node) -> bool:
    """DDP passes a forward's outputs through this node when it looks for unused parameters."""
    return kind(node) == "_DDPSink"


def is_opaque(node: Node) -> bool:
    return is_custom(node) and not is_ddp_output(node)


def saved(node: Node, name: str) -> object:
    """A value that the node kept, or None where reading it could recompute a checkpointed region."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # freed, or changed in place; the backward pass will say so itself
        return None


def saved_tensors(node: Node) -> Iterator[Tensor]:
    for name in dir(node):
        if name.startswith("_raw_saved_") and isinstance(value := saved(node, name[11:]), Tensor):
            yield value


def when_backward_ends(act: Callable[[], object]) -> None:
    """From inside a backward pass. It runs ahead of what DDP queues later, which writes the averaged gradients."""
    Variable._execution_engine.queue_callback(act)  # type: ignore[arg-type]


def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Of all of them together, on the first one's device, in a few kernels however many they are."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        alike.setdefault((values.device, values.dtype), []).append(values)
    with torch.no_grad():
        sums = [
            torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.promote_types(dtype, torch.float32))).square().sum()
            for (_, dtype), tensors in alike.items()
        ]
        return sum((part.to(sums[0].device) for part in sums[1:]), sums[0])
