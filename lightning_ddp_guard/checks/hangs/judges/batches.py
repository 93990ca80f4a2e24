"""Whether the ranks have equally many training batches."""

import math
from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.rules import UnevenBatches
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Alarm, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.core.status import EpochPlace, RankStatus
from lightning_ddp_guard.core.text import plural

ENDED_EARLY = "out-of-batches"  # the round for an epoch whose end was not foreseen


class EpochLength(Record):
    batches: float  # infinite for a stream
    needed: float  # to reach the run's last step


class EpochEnded(Record):
    pass


@judges(EpochLength, UnevenBatches)
def judge_lengths(records: Sequence[EpochLength], settings: Settings) -> Outcomes:
    lengths = [record.batches for record in records]
    if not all(map(math.isfinite, lengths)):
        yield Undecided(UnevenBatches)
    elif not ranks.agree(lengths) and records[0].needed >= min(lengths):
        message = f"The ranks' training loaders have from {min(lengths):,.0f} to {max(lengths):,.0f} batches."
        yield rules.uneven_batches(
            message, [plural(length, "batch") for length in lengths], min(lengths), settings.words
        )


@judges(EpochEnded, UnevenBatches)
def judge_ends(records: Sequence[EpochEnded], settings: Settings) -> Outcomes:
    """A round is named after its batch, so these records come together only where the epochs ended together."""
    yield from ()


def judge_running_out(statuses: Mapping[int, RankStatus], settings: Settings) -> Alarm | None:
    """Whether one rank's epoch has ended where another's goes on. Old statuses cannot make this true."""
    ended = [s.training for s in statuses.values() if s.training.end in ("data", "ended") and not s.ending]
    if not ended or any(status.error or status.terminating for status in statuses.values()):
        return None
    first = min(ended)
    if not (going := [rank for rank, status in statuses.items() if goes_past(status, first)]):
        return None
    short = [rank for rank, status in statuses.items() if status.training.end and status.training[:2] == first[:2]]
    batches = statuses[short[0]].batch + 1
    lines = dict.fromkeys(short, f"ends the epoch after {plural(batches, 'batch')}") | dict.fromkeys(going, "goes on")
    message = f"Epoch {first.epoch} ends on {ranks.named(short)} while other ranks have more batches."
    return Alarm(rules.uneven_batches(message, lines, batches, settings.words))


def goes_past(status: RankStatus, ended: EpochPlace) -> bool:
    own = status.training
    if not status.stage or own.epoch != ended.epoch:
        return False
    wants_more = not own.end and (ended.end == "data" or status.whereabouts.between_batches)
    return own.batches > ended.batches or (own.batches == ended.batches and wants_more)
