"""Whether a rank of a plain loop has stopped training while others wait for it in a later batch."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.rules import UnevenBatches
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Alarm, Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Message, Record
from lightning_ddp_guard.core.status import LEFT, RAN_OUT, RankStatus, waiting_ranks
from lightning_ddp_guard.core.text import plural

ALONE = "ran-out-alone"  # the round in which such a rank waits


class LoaderEnded(Record):
    pass


class EndedTogether(Message):
    pass


@judges(LoaderEnded, UnevenBatches)
def judge_loader_ends(records: Sequence[LoaderEnded], settings: Settings) -> Outcomes:
    """A round is named after its batch, so these records come together only where the epochs ended together."""
    yield EndedTogether()


def judge_leaving(statuses: Mapping[int, RankStatus], settings: Settings) -> Alarm | None:
    leaving = {rank: status for rank, status in statuses.items() if _leaves(status)}
    if not leaving or any(status.error or status.terminating for status in statuses.values()):
        return None
    first = min(leaving.values(), key=lambda status: status.training.batches)
    still = waiting_ranks({rank: status for rank, status in statuses.items() if status.idle or status.ending})
    later = (rank for rank in still if statuses[rank].training.batches > first.training.batches)
    if not (going := sorted(rank for rank in later if rank not in leaving and not statuses[rank].round)):
        return None
    short = [rank for rank, status in leaving.items() if status.training.batches == first.training.batches]
    if first.clue.detail != RAN_OUT:
        return Alarm(rules.left_alone(short, going, first.training.batches, settings.words))
    so_far = plural(first.training.batches, "batch")
    lines = dict.fromkeys(short, f"has run out, after {so_far} in all") | dict.fromkeys(going, "waits in the next one")
    message = f"The training loader runs out on {ranks.named(short)} while other ranks have more batches."
    return Alarm(rules.uneven_batches(message, lines, first.clue.count, settings.words))


def _leaves(status: RankStatus) -> bool:
    # The status of a round that has just ended can be stale; one that has stood still is not.
    return status.training.end == LEFT or (status.round.startswith(ALONE) and status.idle > 0 and not status.silent)
