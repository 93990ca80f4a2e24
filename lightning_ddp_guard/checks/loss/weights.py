"""Reads from the loss's graph how many targets it averages over, and what one of them weighs."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from lightning_ddp_guard.checks.loss import rules
from lightning_ddp_guard.checks.loss.rules import UnevenLossWeight
from lightning_ddp_guard.compat import autograd
from lightning_ddp_guard.runtime.check import BATCH, FIT_END, Check, Judgement, Passed

WARNING_GAP = 0.25
STEPS_BEFORE_WARNING = 3
MAX_TERMS = 8
_MAX_DEPTH = 64
_MEAN = 1  # torch's code for reduction="mean"
_PASSES_THROUGH = {
    "Clone",
    "ToCopy",
    "Neg",
    "View",
    "UnsafeView",
    "Squeeze",
    "Unsqueeze",
    "Alias",
    "Add",
    "Sub",
}
_ELEMENTWISE_LOSSES = {
    "MseLoss",
    "SmoothL1Loss",
    "HuberLoss",
    "BinaryCrossEntropy",
    "BinaryCrossEntropyWithLogits",
}


class Term(NamedTuple):
    targets: float
    weight: float  # of one target in the loss


def terms(node: Any, output: int = 0, weight: float = 1.0, divisor: float = 1.0, depth: int = 0) -> Iterator[Term]:
    """Follow the scalar arithmetic at the top of a loss down to its reductions."""
    if node is None or depth > _MAX_DEPTH:
        return
    kind, edges = autograd.kind(node), list(node.next_functions)
    onward: list[tuple[Any, float, float]] = []
    if autograd.is_ddp_output(node):
        onward = [(edges[min(output, len(edges) - 1)], weight, divisor)]
    elif kind in _PASSES_THROUGH:
        onward = [(edge, weight, divisor) for edge in edges]
    elif kind == "Mul":
        factors = [_number(autograd.saved(node, name)) for name, (child, _) in zip(("other", "self"), edges) if child]
        onward = [(edge, weight * f, divisor) for edge, f in zip([e for e in edges if e[0]], factors) if f]
    elif kind == "Div":
        if not any(child for child, _ in edges[1:]) and (by := _number(autograd.saved(node, "other"))):
            onward = [(edges[0], weight / by, by)]
    elif kind in ("Mean", "Sum"):
        size = math.prod(autograd.saved(node, "self_sym_sizes") or ())
        count = size if kind == "Mean" else 1
        if size == 1 or autograd.kind(edges[0][0]) == "Stack":
            inner = edges if size == 1 else edges[0][0].next_functions
            onward = [(edge, weight / count, divisor) for edge in inner]
        elif size:
            yield Term(size if kind == "Mean" else divisor, weight / count)
    elif kind.startswith("NllLoss") or kind in _ELEMENTWISE_LOSSES:
        if autograd.saved(node, "reduction") != _MEAN:
            yield Term(divisor, weight)
        elif kind in _ELEMENTWISE_LOSSES and (target := autograd.saved(node, "target")) is not None:
            yield Term(target.numel(), weight / max(target.numel(), 1))
        elif total := _number(autograd.saved(node, "total_weight")):
            # Class weights may happen to be whole; the fraction marks them as no count.
            yield Term(total + 0.5 * (autograd.saved(node, "weight") is not None and total % 1 == 0), weight / total)
    for (child, number), its_weight, its_divisor in onward:
        yield from terms(child, number, its_weight, its_divisor, depth + 1)


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else None
    return abs(float(value)) if isinstance(value, int | float) and math.isfinite(value) else None


class EvenLossWeight(Check):
    rules = (UnevenLossWeight,)
    no_evidence = "no mean or sum was found at the top of the loss"
    sparse = ("before_backward",)

    def attach(self) -> None:
        self._passes: list[list[Term]] = []
        self._gaps: list[float] = []  # on rank 0, of the latest audited steps
        self._worst: tuple[list[list[float]], bool] = ([], True)

    def before_backward(self, loss: Tensor) -> None:
        run = self.run
        short = run.trainer.is_last_batch and run.position.batch > 0
        # Manual optimization's passes may be of different losses, so only the first is compared.
        if not short and (run.module.automatic_optimization or not self._passes):
            found = terms(loss.grad_fn, loss.output_nr)
            self._passes.append([term for term, _ in zip(found, range(MAX_TERMS))])

    def observe(self, point: str) -> list[list[Term]] | None:
        if point == BATCH:
            passes = self._passes
            # The first batch is audited in the middle of its window, which is compared whole later.
            self._passes = passes[:] if self.run.count == 1 and self.run.trainer.accumulate_grad_batches > 1 else []
            return passes if passes and all(passes) else None
        return [] if point == FIT_END else None

    def judge(self, point: str, records: list[list[list[Any]]]) -> Judgement:
        if point == BATCH and len({len(found) for passes in records for found in passes}) == 1:
            columns = list(zip(*(found for passes in records for found in passes)))
            gaps = [
                min(rules.spread([t[0] for t in column]), rules.spread([t[1] for t in column])) for column in columns
            ]
            widest = gaps.index(max(gaps))
            self._gaps = [*self._gaps[-31:], gaps[widest]]
            if gaps[widest] > 1e-4:
                counts = [[found[widest][0] for found in passes] for passes in records]
                self._worst = counts, all(abs(c - round(c)) < 0.01 for own in counts for c in own)
        if not self._gaps:
            return
        gap, (counts, whole) = sum(self._gaps) / len(self._gaps), self._worst
        if not counts or gap < 1e-4:
            yield Passed(UnevenLossWeight)
        elif gap < WARNING_GAP or not whole:
            yield rules.uneven_loss_weight("info", gap, counts, not self.run.module.automatic_optimization)
        elif len(self._gaps) >= STEPS_BEFORE_WARNING or point == FIT_END:
            yield rules.uneven_loss_weight("warning", gap, counts, not self.run.module.automatic_optimization)
