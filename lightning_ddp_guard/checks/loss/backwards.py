"""Whether a rank's backward passes reach the model, and how many it makes for a step."""

from collections.abc import Iterator

from torch import Tensor, nn

from lightning_ddp_guard.checks.loss.judges import (
    DISCONNECTED,
    PassesOfAStep,
    SameConnection,
    judge_lone_disconnection,
)
from lightning_ddp_guard.checks.loss.rules import DisconnectedLoss, UnevenAccumulation
from lightning_ddp_guard.checks.loss.weights import terms
from lightning_ddp_guard.core.events import BackwardStarts, OptimizerSteps, Point, WatchedBatchStarts
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import autograd, source
from lightning_ddp_guard.taps.tap import Taps

NODES_TO_LOOK_AT = 16  # a graph with more is taken to be the model's


class LossConnection(Observer):
    """A rank whose loss is cut off waits in a round. That completes if all have such a loss; else the statuses tell."""

    rules = (DisconnectedLoss,)
    among = "model"
    no_evidence = "no backward pass was audited"
    needs_replicas = True
    status_judges = (judge_lone_disconnection,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parameters: set[int] = set()
        self._connected: set[tuple[type, ...]] = set()  # the tops of graphs that were followed to the model
        self.listen(BackwardStarts, self._backward_starts)

    def _backward_starts(self, event: BackwardStarts) -> None:
        top = autograd.top_of(event.loss.grad_fn)
        if (top and top in self._connected) or not event.loss.requires_grad:
            return
        if not (reaches := self._reaches_model(event.loss)):  # parameters may have been made or replaced
            self._parameters = set(map(id, self.job.model.parameters()))
        if reaches or self._reaches_model(event.loss):
            # A graph that ends within its top is as short as a fresh zero's, and cheap to follow each time.
            self._connected.add(top if len(top) == autograd.TOP else ())
        elif event.synced:
            self.meet(DISCONNECTED, SameConnection(), wait=Wait.AS_THE_JOB_WOULD)

    def _reaches_model(self, loss: Tensor) -> bool:
        if loss.grad_fn is None:
            return id(loss) in self._parameters
        nodes = list(autograd.nodes(loss.grad_fn, NODES_TO_LOOK_AT))
        return len(nodes) == NODES_TO_LOOK_AT or any(
            self._is_a_weight(getattr(node, "variable", None)) or autograd.is_opaque(node) for node in nodes
        )

    def _is_a_weight(self, leaf: object) -> bool:
        """A sharded model computes with gathered copies, which it no longer holds after the pass."""
        gathered = isinstance(leaf, nn.Parameter) and bool(self.job.topology.why_no_replicas)
        return gathered or id(leaf) in self._parameters

    def observe(self, point: Point) -> Iterator[SameConnection]:
        if point is Point.BATCH and self._connected:
            yield SameConnection()

    def locate(self, finding: Finding) -> Line | None:
        """A fresh loss has to ask for gradients itself."""
        return source.within(self.job.line_of("step"), lambda node: "requires_grad" in source.own_words(node))


class BackwardPasses(Observer):
    rules = (UnevenAccumulation,)
    among = "data"
    no_evidence = "no optimizer step was audited"
    concerns = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._passes = self._at_step = 0
        self._share = 0.0
        if self.job.automatic_optimization:  # then passes do not pile up from batch to batch
            self.listen(WatchedBatchStarts, lambda _: self._count_until(self.batch_taps))
        else:
            self._count_until(self.taps)

    def _count_until(self, taps: Taps) -> None:
        self.listen(BackwardStarts, self._backward_starts, taps)
        self.listen(OptimizerSteps, self._optimizer_steps, taps)

    def _backward_starts(self, event: BackwardStarts) -> None:
        self._passes += 1
        if self.progress.watching and not self.job.automatic_optimization:
            self._share = next((term.weight * term.targets for term in terms(event.loss)), 0.0)

    def _optimizer_steps(self, _: OptimizerSteps) -> None:
        self._at_step, self._passes = self._passes or self._at_step, 0

    def observe(self, point: Point) -> Iterator[PassesOfAStep]:
        if point is Point.BATCH and self._at_step:
            yield PassesOfAStep(self._at_step, self._share)
