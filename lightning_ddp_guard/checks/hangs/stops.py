"""Holds a rank that is about to stop, until it is known whether the others stop with it."""

import ast
from collections.abc import Iterator

from lightning_ddp_guard.checks.hangs.judges.batches import ENDED_EARLY
from lightning_ddp_guard.checks.hangs.judges.stops import VALIDATES_TO_STOP, StoppedTogether, judge_lone_stop
from lightning_ddp_guard.checks.hangs.rules import RankLocalStop
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.status import Clue, Wait
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import source, stack


class Stops(Observer):
    rules = (RankLocalStop,)
    among = "loop"
    no_evidence = "training did not end"
    status_judges = (judge_lone_stop,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._asked_at: Line | None = None
        self.listen(events.StopRequested, self._stop_requested)
        self.listen(events.EvaluationStarts, self._evaluation_starts)
        self.listen(events.BatchesEnded, self._batches_ended)
        self.listen(events.TrainingEnds, self._training_ends)

    def _stop_requested(self, _: events.StopRequested) -> None:
        self._asked_at = stack.calling_line()
        self.progress.clue = Clue(line=self._asked_at)

    def _evaluation_starts(self, _: events.EvaluationStarts) -> None:
        """A stop in the middle of an epoch begins with a validation, whose collectives would pair wrongly."""
        if self._asked_at and self.progress.count and not self.progress.training.end:
            if (trainer := self.job.trainer) and trainer.stops:
                self._wait(VALIDATES_TO_STOP)

    def _batches_ended(self, _: events.BatchesEnded) -> None:
        if self.progress.training.end in ("should_stop", "-1"):
            self._wait(ENDED_EARLY)

    def _training_ends(self, _: events.TrainingEnds) -> None:
        if self.progress.training.end == "fit":
            self._wait("stopped-fit")

    def _wait(self, point: str) -> None:
        self.meet(point, StoppedTogether(), wait=Wait.WHILE_THEY_WORK)

    def observe(self, point: Point) -> Iterator[StoppedTogether]:
        if point is Point.FIT_END:
            yield StoppedTogether()

    def locate(self, _: object) -> Line | None:
        """`should_stop` comes with its line."""
        hooks = list(source.methods(self.job.model, "on_train_batch_start"))
        return source.first(hooks, _returns_minus_one) or next((hook.line() for hook in hooks), None)


def _returns_minus_one(node: ast.AST) -> bool:
    return isinstance(node, ast.Return) and "-1" in ast.unparse(node)
