"""Whether some ranks alone have ended their epoch or the fit."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.judges.batches import goes_past
from lightning_ddp_guard.checks.hangs.rules import RankLocalStop
from lightning_ddp_guard.core.judge import Alarm, Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.core.status import STOPS, RankStatus

VALIDATES_TO_STOP = "validates-to-stop"


class StoppedTogether(Record):
    pass


@judges(StoppedTogether, RankLocalStop)
def judge_stops(records: Sequence[StoppedTogether], settings: Settings) -> Outcomes:
    """A round is named after its batch, so these records come together only where the ranks stopped together."""
    yield from ()


def judge_lone_stop(statuses: Mapping[int, RankStatus], settings: Settings) -> Alarm | None:
    stopping = {rank: status for rank, status in statuses.items() if _is_stopping(status)}
    if not stopping or any(status.error or status.terminating for status in statuses.values()):
        return None
    first = min(stopping.values(), key=lambda status: status.training)
    if not (going := [rank for rank, status in statuses.items() if _goes_on(status, first)]):
        return None
    alone = [rank for rank, status in stopping.items() if status.training == first.training and rank not in going]
    return Alarm(rules.rank_local_stop(alone, going, first, settings.words))


def _is_stopping(status: RankStatus) -> bool:
    validates = status.round.startswith(VALIDATES_TO_STOP) and status.idle > 0 and not status.silent
    return not status.ending and (status.training.end in STOPS or validates)


def _goes_on(status: RankStatus, stopped: RankStatus) -> bool:
    own, last = status.training, stopped.training
    if last.end == "fit":
        begins_an_epoch = status.place == "the start of the epoch" and own[:2] == last[:2] and bool(own.end)
        return own[:2] > last[:2] or begins_an_epoch
    if not last.end and not status.idle:  # a hook may yet have taken that stop back
        return False
    in_the_skipped_batch = last.end == "-1" and own[:2] == last[:2] and status.backwards > stopped.backwards
    return in_the_skipped_batch or goes_past(status, last)
