"""Reads from the loss's graph how many targets it averages over, and what one of them weighs."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, cast

from torch import Tensor
from torch.autograd.graph import Node

from lightning_ddp_guard.checks.loss.judges import LossTerms, Term, WeightGaps
from lightning_ddp_guard.checks.loss.rules import UnevenLossWeight
from lightning_ddp_guard.core.events import BackwardStarts, Point, WatchedBatchStarts
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import autograd, source
from lightning_ddp_guard.taps.memory import local_shard

MAX_TERMS = 8
_MAX_NODES = 256
_MEAN = 1  # torch's code for reduction="mean"
_PASSES_THROUGH = {"Clone", "ToCopy", "Neg", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Alias", "Add", "Sub"}
_ELEMENTWISE_LOSSES = {"MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
_AVERAGES = {"cross_entropy", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits", "mean"}
Edge = tuple[Node | None, int]


class Scale(NamedTuple):
    weight: float = 1.0  # of a node's value in the loss
    divisor: float = 1.0  # the nearest one above it, which for a sum is its count of targets


class LossWeights(Observer):
    rules = (UnevenLossWeight,)
    among = "data"
    no_evidence = "no mean or sum was found at the top of the loss"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._passes: list[list[Term]] = []
        self._past = WeightGaps()
        self._manual = not self.job.automatic_optimization
        self.listen(WatchedBatchStarts, lambda _: self.listen(BackwardStarts, self._read_loss, self.batch_taps))

    def _read_loss(self, event: BackwardStarts) -> None:
        # Manual optimization's passes may be of different losses, so only the first is compared.
        if not self.in_short_batch and not (self._manual and self._passes):
            self._passes.append(list(islice(terms(event.loss), MAX_TERMS)))

    def observe(self, point: Point) -> Iterator[LossTerms]:
        accumulates = self.job.limits.accumulation > 1
        if point is Point.BATCH:
            passes = self._passes
            # The first batch is audited in the middle of its window, which is compared whole later.
            self._passes = passes[:] if self.progress.count == 1 and accumulates else []
            if passes and all(passes):
                yield LossTerms(passes, self._manual, accumulates, self._past)
        elif point is Point.FIT_END:
            yield LossTerms([], self._manual, accumulates, self._past)

    def hear(self, message: Message | Memo) -> None:
        if isinstance(message, WeightGaps):
            self._past = message

    def locate(self, finding: Finding) -> Line | None:
        return source.within(self.job.line_of("step"), lambda node: bool(_AVERAGES & source.own_words(node)))


def terms(loss: Tensor) -> Iterator[Term]:
    """Follow the scalar arithmetic at the top of a loss down to its reductions."""
    todo: list[tuple[Edge, Scale]] = [((loss.grad_fn, loss.output_nr), Scale())]
    for _ in range(_MAX_NODES):
        if not todo:
            return
        (node, output), scale = todo.pop()
        if node is None:
            continue
        if onward := _onward(node, output, scale):
            todo += reversed(onward)
        elif term := _reduction(node, scale):
            yield term


def _onward(node: Node, output: int, scale: Scale) -> list[tuple[Edge, Scale]]:
    kind, edges = autograd.kind(node), list(node.next_functions)
    if autograd.is_ddp_output(node):
        return [(edges[min(output, len(edges) - 1)], scale)]
    if kind in _PASSES_THROUGH:
        return [(edge, scale) for edge in edges]
    if kind == "Mul":
        factors = [(edge, _saved_number(node, name)) for name, edge in zip(("other", "self"), edges) if edge[0]]
        return [(edge, Scale(scale.weight * factor, scale.divisor)) for edge, factor in factors if factor]
    if kind == "Div":
        by = 0 if any(child for child, _ in edges[1:]) else _saved_number(node, "other")
        return [(edges[0], Scale(scale.weight / by, by))] if by else []
    return _over_scalars(node, scale) if kind in ("Mean", "Sum") else []


def _over_scalars(node: Node, scale: Scale) -> list[tuple[Edge, Scale]]:
    """A mean or sum of one value, or of stacked losses, reduces no targets."""
    size, edges = _input_size(node), node.next_functions
    if size != 1:
        source = edges[0][0]
        edges = source.next_functions if size and source and autograd.kind(source) == "Stack" else ()
    count = size if autograd.kind(node) == "Mean" else 1
    return [(edge, Scale(scale.weight / count, scale.divisor)) for edge in edges]


def _reduction(node: Node, scale: Scale) -> Term | None:
    kind = autograd.kind(node)
    is_loss = kind.startswith("NllLoss") or kind in _ELEMENTWISE_LOSSES
    if kind == "Sum" or (is_loss and autograd.saved(node, "reduction") != _MEAN):
        return Term(scale.divisor, scale.weight)
    count = 0.0
    if kind == "Mean":
        count = _input_size(node)
    elif kind in _ELEMENTWISE_LOSSES and isinstance(target := autograd.saved(node, "target"), Tensor):
        count = target.numel()
    elif is_loss and (count := _saved_number(node, "total_weight")) and autograd.saved(node, "weight") is not None:
        # Class weights may happen to be whole; the fraction marks them as no count.
        return Term(count + 0.5 * (count % 1 == 0), scale.weight / count)
    return Term(count, scale.weight / count) if count else None


def _input_size(node: Node) -> int:
    return math.prod(cast(Sequence[int], autograd.saved(node, "self_sym_sizes") or ()))


def _saved_number(node: Node, name: str) -> float:
    """Its size; 0 for anything but one finite number."""
    value = autograd.saved(node, name)
    if isinstance(value, Tensor):
        value = local_shard(value).item() if value.numel() == 1 else None
    return abs(float(value)) if isinstance(value, int | float) and math.isfinite(value) else 0.0
