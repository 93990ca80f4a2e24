"""Whether every rank's backward passes take part in the same all-reduces."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from lightning_ddp_guard.checks.loss import rules
from lightning_ddp_guard.checks.loss.rules import DisconnectedLoss, UnevenAccumulation
from lightning_ddp_guard.compat import autograd, ddp
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.runtime.check import BATCH, Alarm, Check, Judgement, Passed
from lightning_ddp_guard.runtime.pulse import Pulse

DISCONNECTED = "disconnected"
NODES_TO_LOOK_AT = 16  # a graph with more is taken to be the model's


class ConnectedLoss(Check):
    """A rank with such a loss waits in a round. That completes if all have one; else the pulses tell."""

    rules = (DisconnectedLoss,)
    no_evidence = "no backward pass was audited"
    needs_replicas = True

    def attach(self) -> None:
        self._parameters = {id(parameter): parameter for parameter in self.run.module.parameters()}
        self._connected: set[tuple[type, ...]] = set()  # the tops of graphs that were followed to the model

    def before_backward(self, loss: Tensor) -> None:
        top = autograd.top_of(loss.grad_fn)
        if (top and top in self._connected) or not loss.requires_grad:
            return
        if self._reaches_model(loss):
            # A graph that ends within its top is as short as a fresh zero's, and cheap to follow each time.
            self._connected.add(top if len(top) == autograd.TOP else ())
        elif ddp.backward_syncs(self.run.trainer):
            self.run.meet(self, DISCONNECTED, True)

    def _reaches_model(self, loss: Tensor) -> bool:
        if loss.grad_fn is None:
            return id(loss) in self._parameters
        count = 0
        for count, node in enumerate(autograd.nodes(loss.grad_fn, NODES_TO_LOOK_AT), 1):  # noqa: B007
            if id(getattr(node, "variable", None)) in self._parameters or autograd.is_opaque(node):
                return True
        return count == NODES_TO_LOOK_AT

    def observe(self, point: str) -> bool | None:
        return (point == BATCH and bool(self._connected)) or None

    def judge(self, point: str, records: list[bool]) -> Judgement:
        yield Passed(DisconnectedLoss)

    def triage(self, pulses: dict[int, Pulse]) -> Iterable[Alarm]:
        cut = [rank for rank, pulse in pulses.items() if pulse.get("round", "").startswith(DISCONNECTED)]
        if not cut:
            return []
        count, passes = pulses[cut[0]]["backwards"]
        # The pulse of a round that has just completed can be stale; one that has stood still is not.
        settled = pulses[cut[0]].get("idle", 0) > 0 and not pulses[cut[0]].get("silent")
        ahead = [
            rank
            for rank, pulse in pulses.items()
            if settled and pulse.get("idle", 0) > 0 and tuple(pulse["backwards"]) > (count, passes)
        ]
        lines = dict.fromkeys(ahead, "waits in the all-reduce") | dict.fromkeys(cut, "its loss reaches no parameter")
        return [Alarm(rules.disconnected_loss(lines, cut, pulses[cut[0]]["batch"]))] if ahead else []


class EvenBackwards(Check):
    rules = (UnevenAccumulation,)
    no_evidence = "no optimizer step was audited"

    def attach(self) -> None:
        self._passes = 0
        self._at_step: int | None = None
        if self.run.module.automatic_optimization:  # then passes do not pile up from batch to batch
            self.sparse = ("before_backward", "before_step")

    def before_backward(self, loss: Tensor) -> None:
        self._passes += 1

    def before_step(self, optimizer: Any) -> None:
        self._at_step, self._passes = self._passes or self._at_step, 0

    def observe(self, point: str) -> int | None:
        return self._at_step if point == BATCH else None

    def judge(self, point: str, records: list[int]) -> Judgement:
        yield Passed(UnevenAccumulation) if ranks.agree(records) else rules.uneven_accumulation(records)
