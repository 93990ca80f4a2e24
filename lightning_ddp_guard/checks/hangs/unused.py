"""Asks DDP's reducer, after each backward pass, whether it still waits for a gradient."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.checks.hangs.judges.unused import UNUSED, AwaitedGradients, judge_lone_unused
from lightning_ddp_guard.checks.hangs.rules import UnusedParameters
from lightning_ddp_guard.core.events import BackwardEnds, Event, ModelWrapped, OptimizerSteps, Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.status import Clue, Wait
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import ddp, source


class MissingGradients(Observer):
    """A rank that lacks some waits in a round. That completes if all ranks do; else the statuses tell."""

    rules = (UnusedParameters,)
    among = "model"
    no_evidence = "no backward pass went through DDP"
    needs_replicas = True
    status_judges = (judge_lone_unused,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._names: WeakKeyDictionary[DistributedDataParallel, list[str]] = WeakKeyDictionary()
        self._asked = False
        self._note_names()  # a plain loop may freeze or unfreeze tensors between the wrap and its first batch
        self.listen(ModelWrapped, self._model_wrapped)

    def _note_names(self) -> None:
        for wrapper in self.job.wrappers:
            if wrapper not in self._names:
                self._names[wrapper] = ddp.reduced_names(wrapper, self.job.model)

    def _model_wrapped(self, _: ModelWrapped) -> None:
        self._note_names()
        # By hand, a second backward pass may still bring the rest.
        self.listen(BackwardEnds if self.job.automatic_optimization else OptimizerSteps, self._ask)

    def _ask(self, _: Event) -> None:
        for wrapper in self.job.wrappers:
            self._asked = True
            if places := ddp.awaited_gradients(wrapper):
                self._wait(wrapper, places)

    def _wait(self, wrapper: DistributedDataParallel, places: list[int]) -> None:
        self._note_names()
        awaited = (self._names[wrapper][place] for place in places if place < len(self._names[wrapper]))
        if names := [name for name in awaited if self.settings.considers(UnusedParameters, name)]:
            mode = "static_graph" if wrapper.static_graph else "searched" if wrapper.find_unused_parameters else ""
            self.progress.clue = Clue(names[:3], len(names), mode)
            self.meet(UNUSED, AwaitedGradients(self.progress.clue), wait=Wait.AS_THE_JOB_WOULD)

    def observe(self, point: Point) -> Iterator[AwaitedGradients]:
        if point is Point.BATCH and self._asked:
            yield AwaitedGradients(Clue())

    def locate(self, finding: Finding) -> Line | None:
        return source.creation(self.job.model, finding.subject) or self.job.line_of("step")
