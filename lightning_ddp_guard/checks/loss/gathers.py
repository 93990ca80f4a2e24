"""Looks for the other ranks' rows among the tensors that the loss's graph has saved."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_ddp_guard.checks.loss.judges import GradientStops
from lightning_ddp_guard.checks.loss.rules import GatherWithoutGradient
from lightning_ddp_guard.core.events import BackwardStarts, Point, WatchedBatchStarts
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import autograd, saved_rows, stack
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives

MAX_CALLS = 8
MAX_NODES = 2000
ROWS_TO_FIND = 4
AUDITS_TO_SEARCH = 4  # for one line of code; after that it is known to be harmless


class Call(NamedTuple):
    collective: Collective
    given: Tensor
    producer: Node  # of that tensor
    line: Line | None


class GatheredTensors(Observer):
    rules = (GatherWithoutGradient,)
    no_evidence = "no backward pass was audited"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._calls: list[Call] = []
        self._searches: Counter[Line | None] = Counter()
        self._found: list[tuple[str, Line | None]] | None = None
        self.listen(WatchedBatchStarts, self._watch)

    def _watch(self, _: WatchedBatchStarts) -> None:
        tap_collectives(self.batch_taps, self._note)
        self.listen(BackwardStarts, self._search, self.batch_taps)
        self.batch_taps.defer(self._calls.clear)

    def _note(self, call: Collective) -> None:
        given, wanted = call.given, call.operation in ("all_gather", "all_reduce") and len(self._calls) < MAX_CALLS
        if wanted and given is not None and given.grad_fn is not None:
            self._calls.append(Call(call, given, given.grad_fn, stack.calling_line()))

    def _search(self, event: BackwardStarts) -> None:
        self._found = self._found or []
        calls = [call for call in self._calls if self._searches[call.line] < AUDITS_TO_SEARCH]
        self._calls.clear()
        graph = list(autograd.nodes(event.loss.grad_fn, MAX_NODES)) if calls and event.loss.grad_fn else []
        for call in calls:
            self._searches[call.line] += 1
            if not _has_backward(call, graph) and _reaches_loss(call, graph):
                self._found.append((call.collective.operation, call.line))

    def observe(self, point: Point) -> Iterator[GradientStops]:
        if point is Point.BATCH and self._found is not None:
            yield GradientStops(self._found)
            self._found = None


def _has_backward(call: Call, graph: list[Node]) -> bool:
    """Whether the collective ran inside a Function, which the graph then holds above the given tensor."""
    return any(autograd.is_opaque(node) and call.producer in autograd.children(node) for node in graph)


@torch.no_grad()
def _reaches_loss(call: Call, graph: list[Node]) -> bool:
    given = call.given
    if call.collective.operation == "all_reduce":
        # In place. Reducing a scalar loss for logging changes its value and not its gradient.
        return given.numel() > 1 and call.producer in graph
    width = given.shape[-1] if given.dim() > 1 and given.shape[-1] > 2 else given.numel()
    received = [part for part in call.collective.received() if part.numel()]
    if not received or not 3 <= width <= saved_rows.ELEMENTS_AT_ONCE:
        return False
    theirs = next(saved_rows.directions(received[0], width))[:ROWS_TO_FIND]
    # Features may have collapsed, so a match must be far closer than any of this rank's own rows.
    return saved_rows.holds(graph, theirs, reach=(0.1 * saved_rows.distances(theirs, given)).clamp(max=0.02))
