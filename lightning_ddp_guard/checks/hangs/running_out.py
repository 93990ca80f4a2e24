"""In a plain loop, ranks may go round loaders of different lengths. It is a fault once one of them does not go on."""

from collections.abc import Iterator

from lightning_ddp_guard.checks.hangs.judges.running_out import (
    ALONE,
    EndedTogether,
    LoaderEnded,
    judge_leaving,
)
from lightning_ddp_guard.checks.hangs.rules import RankLocalStop, UnevenBatches
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.status import LEFT, RAN_OUT, Clue, Wait
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps.collectives import POINT_TO_POINT, Collective, tap_collectives


class RunningOut(Observer):
    """A rank whose loader ran out alone waits in a round, before its next collective can pair with DDP's."""

    rules = (UnevenBatches, RankLocalStop)
    among = "loop"
    no_evidence = "no epoch ended"
    status_judges = (judge_leaving,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._until_it_goes_on = self.taps.nested()
        self._alone = False
        self.listen(events.BatchesEnded, self._batches_ended)

    def _batches_ended(self, _: events.BatchesEnded) -> None:
        end = self.progress.training.end
        if end == RAN_OUT and self.progress.epoch_audited:
            self._alone, self.progress.clue = True, Clue(count=self.progress.batch + 1, detail=RAN_OUT)
            for kind in (events.BatchStarts, events.DataGoesOn):
                self.listen(kind, self._forget, self._until_it_goes_on)
        elif end == LEFT and self._alone:
            self._wait()

    def _forget(self, _: object) -> None:
        self._alone, self.progress.clue = False, Clue()
        self._until_it_goes_on.remove()

    def observe(self, point: Point) -> Iterator[LoaderEnded]:
        if point is Point.EPOCH_END and self.job.trainer is None:
            if self._alone and self.progress.training.end == RAN_OUT:  # until the verdict says otherwise
                tap_collectives(self._until_it_goes_on, self._collective_comes)
            yield LoaderEnded()

    def hear(self, message: Message | Memo) -> None:
        if isinstance(message, EndedTogether):
            self._forget(message)

    def _collective_comes(self, call: Collective) -> None:
        could_pair = call.group.size() == self.world_size or self.job.topology.is_sharded
        if call.operation != POINT_TO_POINT and could_pair:
            self._until_it_goes_on.remove()
            self._wait()
            self._forget(call)

    def _wait(self) -> None:
        self.meet(ALONE, wait=Wait.AS_THE_JOB_WOULD)

    def locate(self, finding: Finding) -> Line | None:
        return self.job.line_of("training loaders")
