"""Looks for the other ranks' rows among the tensors that the loss's graph has saved."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ddp_guard.checks.loss import rules
from lightning_ddp_guard.checks.loss.rules import GatherWithoutGradient
from lightning_ddp_guard.compat import autograd
from lightning_ddp_guard.compat.patches import Patches
from lightning_ddp_guard.compat.process_group import Collective, tap_collectives
from lightning_ddp_guard.runtime.check import BATCH, Check, Judgement, Passed
from lightning_ddp_guard.runtime.pulse import calling_line

MAX_CALLS = 8
MAX_NODES = 2000
MAX_ELEMENTS = 1 << 24
ROWS_TO_FIND = 4
AUDITS_TO_SEARCH = 4  # for one line of code; after that it is known to be harmless


class Call(NamedTuple):
    collective: Collective
    producer: Any  # the node that made the given tensor
    line: str


class GatheredGradient(Check):
    rules = (GatherWithoutGradient,)
    no_evidence = "no backward pass was audited"
    sparse = ("before_backward",)

    def attach(self) -> None:
        self._calls: list[Call] = []
        self._searches: dict[str, int] = {}
        self._found: list[list[str]] | None = None

    def watch(self, patches: Patches) -> None:
        tap_collectives(patches, self.run.shielded(self, self._note))
        patches.defer(self._calls.clear)

    def _note(self, call: Collective) -> None:
        if call.given.requires_grad and call.given.grad_fn is not None and len(self._calls) < MAX_CALLS:
            self._calls.append(Call(call, call.given.grad_fn, calling_line()))

    def before_backward(self, loss: Tensor) -> None:
        self._found = self._found or []
        calls = [call for call in self._calls if self._searches.get(call.line, 0) < AUDITS_TO_SEARCH]
        self._calls.clear()
        graph = list(autograd.nodes(loss.grad_fn, MAX_NODES)) if calls and loss.grad_fn else []
        for call in calls:
            self._searches[call.line] = self._searches.get(call.line, 0) + 1
            if not _has_backward(call, graph) and _reaches_loss(call, graph):
                self._found.append([call.collective.operation, call.line])

    def observe(self, point: str) -> list[list[str]] | None:
        if point != BATCH:
            return None
        found, self._found = self._found, None
        return found

    def judge(self, point: str, records: list[list[list[str]]]) -> Judgement:
        found = next((entry for record in records for entry in record), None)
        yield rules.gather_without_gradient(*found) if found else Passed(GatherWithoutGradient)


def _has_backward(call: Call, graph: list[Any]) -> bool:
    """Whether the collective ran inside a Function, which the graph then holds above the given tensor."""
    return any(autograd.is_opaque(node) and call.producer in autograd.children(node) for node in graph)


@torch.no_grad()
def _reaches_loss(call: Call, graph: list[Any]) -> bool:
    given = call.collective.given
    if call.collective.operation == "all_reduce":
        # In place. Reducing a scalar loss for logging changes its value and not its gradient.
        return given.numel() > 1 and call.producer in graph
    received = [part for part in call.collective.received if part.numel()]
    if not received or given.numel() < 3:
        return False
    width = given.shape[-1] if given.dim() > 1 and given.shape[-1] > 2 else given.numel()
    theirs, ours = _directions(received[0], width)[:ROWS_TO_FIND], _directions(given, width)
    # Features may have collapsed, so a match must be far closer than any of this rank's own rows.
    reach = (0.1 * _distances(theirs, ours)).clamp(max=0.02)
    for node in graph:
        for tensor in autograd.saved_tensors(node):
            for rows in _as_rows(tensor, width):
                if (_distances(theirs, _directions(rows, width)) < reach).all():
                    return True
    return False


def _directions(tensor: Tensor, width: int) -> Tensor:
    return F.normalize(tensor.detach().reshape(-1, width).float(), dim=1)


def _distances(wanted: Tensor, rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return torch.cdist(wanted.to(rows.device), rows, compute_mode="donot_use_mm_for_euclid_dist").min(1).values


def _as_rows(tensor: Tensor, width: int) -> Iterator[Tensor]:
    if tensor.is_floating_point() and tensor.layout is torch.strided and 0 < tensor.numel() <= MAX_ELEMENTS:
        dims = [dim for dim, size in enumerate(tensor.shape) if size == width]
        yield from (tensor.movedim(dim, -1) for dim in dims)
        if not dims and tensor.numel() % width == 0 and tensor.squeeze().dim() == 1:
            yield tensor  # the ranks' vectors, end to end
