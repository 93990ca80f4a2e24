"""Looks for the other ranks' rows among the tensors that the loss's graph has saved."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from lightning_ddp_guard.checks.loss.judges import GradientStops
from lightning_ddp_guard.checks.loss.rules import GatherWithoutGradient
from lightning_ddp_guard.core.events import BackwardStarts, Point, WatchedBatchStarts
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import autograd, stack
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives

MAX_CALLS = 8
MAX_NODES = 2000
MAX_ELEMENTS = 1 << 24
ELEMENTS_AT_ONCE = 1 << 19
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
    if not received or not 3 <= width <= ELEMENTS_AT_ONCE:
        return False
    theirs = next(_directions(received[0], width))[:ROWS_TO_FIND]
    # Features may have collapsed, so a match must be far closer than any of this rank's own rows.
    reach = (0.1 * _distances(theirs, given)).clamp(max=0.02)
    candidates = (rows for node in graph for saved in autograd.saved_tensors(node) for rows in _as_rows(saved, width))
    return any((_distances(theirs, rows) < reach).all() for rows in candidates)


def _directions(tensor: Tensor, width: int) -> Iterator[Tensor]:
    """Its rows at length 1, a bounded number at a time."""
    if tensor.numel() <= ELEMENTS_AT_ONCE:
        yield F.normalize(tensor.detach().reshape(-1, width).float(), dim=1)
    elif len(tensor) == 1:
        yield from _directions(tensor[0], width)
    else:
        unit = width if tensor.dim() == 1 else 1
        for part in tensor.split(unit * max(1, ELEMENTS_AT_ONCE * len(tensor) // tensor.numel() // unit)):
            yield from _directions(part, width)


def _distances(wanted: Tensor, tensor: Tensor) -> Tensor:
    """From each wanted row to the tensor's nearest."""
    with torch.autocast(tensor.device.type, enabled=False):
        nearest = [
            torch.cdist(wanted.to(rows.device), rows, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
            for rows in _directions(tensor, wanted.shape[1])
        ]
    return torch.stack(nearest).amin(0).to(wanted.device)


def _as_rows(tensor: Tensor, width: int) -> Iterator[Tensor]:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    # A sharded model frees a layer's weights after its forward, and leaves their shape.
    if dense and tensor.is_floating_point() and 0 < tensor.numel() <= MAX_ELEMENTS and tensor.untyped_storage().size():
        dims = [dim for dim, size in enumerate(tensor.shape) if size == width]
        yield from (tensor.movedim(dim, -1) for dim in dims)
        if not dims and tensor.numel() % width == 0 and tensor.squeeze().dim() == 1:
            yield tensor.squeeze()  # the ranks' vectors, end to end
