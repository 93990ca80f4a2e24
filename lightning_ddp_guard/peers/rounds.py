"""How long a rank waits in a round, and which rounds can never complete."""

from collections import Counter
from collections.abc import Mapping

from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.status import BRIEF_SECONDS, RankStatus, Wait, waiting_ranks

SHORTEST_SECONDS = 0.2
SECONDS_IN_PASSING = 0.5


class Patience:
    """Where ranks do not come together, the job should not pay for that again and again."""

    def __init__(self, group_timeout: float) -> None:
        self._group_timeout = group_timeout
        self._missed: Counter[str] = Counter()  # in a row, by point
        self._missed_at: int | None = None  # the count of batches, if the latest round was missed

    def limit(self, point: str, count: int, wait: Wait) -> tuple[Wait, float]:
        # Ranks leave an all-reduce together, so one batch at which they did not meet says little.
        expected = wait is Wait.AS_THE_JOB_WOULD or point == Point.BATCH
        if self._missed[point] > expected or (self._missed_at == count and not expected):
            return Wait.BRIEFLY, SHORTEST_SECONDS
        if wait is Wait.IN_PASSING:
            return Wait.BRIEFLY, SECONDS_IN_PASSING
        # The late rank may be in a collective that waits for this one, and must not time out.
        brief = min(BRIEF_SECONDS, self._group_timeout / 4)
        return wait, brief if wait is Wait.BRIEFLY else self._group_timeout / 2

    def note(self, point: str, count: int, met: bool) -> None:
        self._missed[point] = 0 if met else self._missed[point] + 1
        self._missed_at = None if met else count


def rounds_to_release(statuses: Mapping[int, RankStatus], patience: float) -> set[str]:
    """A rank that stands still elsewhere may be waiting for those in the round, as it would not without the guard."""
    still = {rank: status for rank, status in statuses.items() if status.standstill >= patience}
    waiting = waiting_ranks(still)
    left = any(status.gone or status.ending for status in statuses.values())
    places = {status.round for status in still.values()}
    blocked = {status.round for rank, status in still.items() if status.round or rank in waiting}
    return {
        status.round
        for status in still.values()
        if status.round and (left or len(places if status.wait is Wait.WHILE_THEY_WORK else blocked) > 1)
    }
