"""Notes how long epochs are, and that a stage reached its end. The rest is in the statuses that the watchdog reads."""

import math
from collections.abc import Iterator

from lightning_ddp_guard.checks.hangs.judges.batches import ENDED_EARLY, EpochEnded, EpochLength, judge_running_out
from lightning_ddp_guard.checks.hangs.judges.standstill import StageEnded, judge_standstill
from lightning_ddp_guard.checks.hangs.rules import CollectiveMismatch, StalledRank, UnevenBatches
from lightning_ddp_guard.core.events import BatchesEnded, BatchStarts, EpochStarts, Point
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.engine.observer import ALL_STAGES, Context, Observer


class EpochLengths(Observer):
    """A rank whose epoch ends unforeseen waits in a round, before its collectives can pair with the wrong ones."""

    rules = (UnevenBatches,)
    among = "loop"
    no_evidence = "no epoch ended"
    concerns = "training loaders"
    status_judges = (judge_running_out,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.listen(EpochStarts, self._epoch_starts)
        self._in_a_stream = self.taps.nested()
        self.listen(BatchesEnded, self._batches_ended)

    def observe(self, point: Point) -> Iterator[EpochLength]:
        if point is Point.DATA_READY:
            job, limits = self.job, self.job.limits
            steps = limits.max_steps if limits.max_steps is not None and job.automatic_optimization else math.inf
            yield EpochLength(limits.batches_an_epoch, needed=(steps - job.step) * limits.accumulation)

    def _epoch_starts(self, _: EpochStarts) -> None:
        self._in_a_stream.remove()
        if math.isinf(self.job.limits.batches_an_epoch) and self.job.has_trainer:
            self.listen(BatchStarts, self._batch_starts, self._in_a_stream)

    def _batch_starts(self, _: BatchStarts) -> None:
        if self.progress.training.end:
            self.meet("last-batch", EpochEnded(), wait=Wait.AS_THE_JOB_WOULD)

    def _batches_ended(self, _: BatchesEnded) -> None:
        if self.progress.training.end == "ended":  # a length that was wrong, or a limit
            self.meet(ENDED_EARLY, EpochEnded(), wait=Wait.WHILE_THEY_WORK)


class StageEnd(Observer):
    rules = (CollectiveMismatch, StalledRank)
    no_evidence = "the stage did not reach its last audit"
    stages = ALL_STAGES
    status_judges = (judge_standstill,)

    def observe(self, point: Point) -> Iterator[StageEnded]:
        if point is (Point.FIT_END if self.job.stage == "fit" else Point.EVALUATION_END):
            yield StageEnded()
