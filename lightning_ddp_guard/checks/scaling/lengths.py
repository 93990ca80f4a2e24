"""Notes how long an epoch is, and how long each schedule."""

import math
from collections.abc import Iterator
from functools import partial

from lightning_ddp_guard.checks.scaling import curves
from lightning_ddp_guard.checks.scaling.judges.sizes import ScheduleLength, ScheduleLengths, Window
from lightning_ddp_guard.checks.scaling.probing import probe
from lightning_ddp_guard.checks.scaling.rules import ScheduleLengthMismatch, ShortAccumulationWindow
from lightning_ddp_guard.core.events import BatchStarts, Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.job import Scheduled
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.engine import lengths
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import source
from lightning_ddp_guard.taps.schedulers import Curve

BATCHES_TO_LEARN_THE_PACE = 4  # at which manual optimization steps its schedulers


class RunLengths(Observer):
    rules = (ScheduleLengthMismatch, ShortAccumulationWindow)
    among = "data"
    no_evidence = "the run's length is not known"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._window_sent = self._schedules_sent = False
        self._first_steps: list[int] = []
        self._streamed = math.inf  # batches in an epoch whose length was not declared
        self._until_known = self.taps.nested()
        self.listen(BatchStarts, self._batch_starts, self._until_known)

    def _batch_starts(self, _: BatchStarts) -> None:
        if self.progress.training.end:
            self._streamed = self.progress.batch + 1

    def observe(self, point: Point) -> Iterator[Record]:
        job = self.job
        if point not in (Point.DATA_READY, Point.BATCH, Point.EPOCH_END) or not (trainer := job.trainer):
            return
        limits = job.limits
        batches = min(limits.batches_an_epoch, self._streamed)
        if math.isfinite(batches) and not self._window_sent:
            self._window_sent = True
            self._until_known.remove()
            yield Window(int(batches), limits.accumulation, trainer.limits_training_batches)
        if self._schedules_sent:
            return
        steps = [getattr(entry.scheduler, "last_epoch", 0) for entry in job.schedulers]
        self._first_steps = self._first_steps or steps
        if job.automatic_optimization or (point is Point.BATCH and self.progress.count >= BATCHES_TO_LEARN_THE_PACE):
            self._schedules_sent = True
            cut = trainer.fast_dev_run or (trainer.limits_training_batches and limits.max_steps is None)
            advanced = [now - first for now, first in zip(steps, self._first_steps)]
            found = self._schedules(advanced) if self.rank == 0 and not cut else []
            yield ScheduleLengths(found, limits.accumulation, job.resumed is not None, cut)

    def locate(self, finding: Finding) -> Line | None:
        if finding.rule == ShortAccumulationWindow.id:
            return self.job.line_of("loop")
        return source.within(self.job.line_of("optimizers"), lambda node: finding.subject in source.own_words(node))

    def _schedules(self, advanced: list[int]) -> list[ScheduleLength]:
        paced = (
            (entry.scheduler, self._steps_of(entry, so_far)) for entry, so_far in zip(self.job.schedulers, advanced)
        )
        stepping = [(scheduler, steps) for scheduler, steps in paced if 1 < steps < math.inf]
        reach = 1.5 * self.world_size * self.job.limits.accumulation
        found = probe([(scheduler, partial(_length, int(reach * steps))) for scheduler, steps in stepping], int | None)
        return [ScheduleLength(type(stepping[i][0]).__name__, length, stepping[i][1]) for i, length in found.items()]

    def _steps_of(self, scheduled: Scheduled, steps_so_far: int) -> float:
        """How often the run will step this scheduler; 0 for one that steps by epoch."""
        limits, progress = self.job.limits, self.progress
        if self.job.automatic_optimization:
            return lengths.planned_steps(limits) / scheduled.frequency if scheduled.each_step else 0
        in_first_epoch = progress.batch + 1 == progress.count
        pace = steps_so_far / progress.count if in_first_epoch and steps_so_far > 1 else 0
        return lengths.planned_steps(limits) * pace if pace and limits.max_steps is None else 0


def _length(horizon: int, curve: Curve) -> int | None:
    return curves.decay_length(curves.height_of(curve), horizon)
