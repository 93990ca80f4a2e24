"""Whether an epoch's order repeats an earlier one."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.rules import RepeatedEpochOrder
from lightning_ddp_guard.core.finding import SEVERITIES, Severity
from lightning_ddp_guard.core.judge import Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Frozen, RecordOf

CHANCE = 1e-5


class Repeat(Frozen):
    """About an epoch that began as the one before. The shuffler is what should have made it differ."""

    overfits: bool = False
    surprise: float = 0.0  # minus the log of the chance that shuffles would repeat so often
    shuffler_epoch: Literal["", "stood", "moved"] = ""  # empty where it cannot be read
    shuffler_takes_epoch: bool = False
    stale_in_workers: bool = False
    dataset_moved: bool = False  # it was told the epoch
    says_unshuffled: bool = False
    has_shuffling_code: bool = False


class Resume(Frozen):
    """About the first epoch after a resume."""

    shuffler_epoch: int | None
    start: str  # a digest
    earlier_starts: Mapping[int, str]
    surprise: float


class EpochOrder(RecordOf):
    """What is new about one loader since the last audit."""

    epoch: int = 0
    culprit: str = ""
    has_shuffler: bool = False
    by_index: bool = False  # else the start is known by its contents
    workers: bool = False
    changed: bool = False
    repeat: Repeat | None = None
    resume: Resume | None = None
    set_at: Line | None = None  # where the job calls set_epoch already; from rank 0


@judges(EpochOrder, RepeatedEpochOrder)
def judge_order(records: Sequence[EpochOrder], settings: Settings) -> Outcomes:
    beyond_chance = math.log(len(records) / CHANCE)
    causes = {rank: cause for rank, record in enumerate(records) if (cause := _cause(record, beyond_chance))}
    replays = [(r, epoch) for r in records if (epoch := _replayed_epoch(r, beyond_chance)) is not None]
    if replays:
        first, replayed = replays[0]
        yield findings.replayed_on_resume(
            first.subject, first.epoch, replayed, first.culprit, first.workers, settings.words
        )
    elif causes:
        rank = max(causes, key=lambda rank: SEVERITIES.index(causes[rank][0]))
        worst, (severity, why) = records[rank], causes[rank]
        yield findings.repeated_order(
            severity, worst.subject, worst.epoch, worst.culprit, why, list(causes), records[0].set_at, settings.words
        )
    elif not all(record.changed or (record.repeat and record.repeat.dataset_moved) for record in records):
        yield Undecided(RepeatedEpochOrder)


def _cause(record: EpochOrder, beyond_chance: float) -> tuple[Severity, str] | None:
    if (repeat := record.repeat) is None:
        return None
    if repeat.overfits:
        return "info", "fixed"
    if repeat.shuffler_epoch == "stood":
        return "error", "stale"
    if record.by_index and repeat.dataset_moved:
        return None  # it may map these indices to other samples each epoch
    surprising = repeat.surprise > beyond_chance
    if record.has_shuffler:
        return _cause_in_shuffler(repeat, record.by_index) if surprising else None
    unclear = surprising and not repeat.says_unshuffled and (record.by_index or repeat.has_shuffling_code)
    return ("warning", "unclear") if unclear else ("info", "fixed")


def _cause_in_shuffler(repeat: Repeat, by_index: bool) -> tuple[Severity, str]:
    moved = repeat.shuffler_epoch == "moved"
    if moved and not by_index:  # a stream may shuffle a few whole shards only
        return ("error", "workers") if repeat.stale_in_workers else ("info", "fixed")
    return "error", "stale" if repeat.shuffler_takes_epoch and not moved else "reseeded"


def _replayed_epoch(record: EpochOrder, beyond_chance: float) -> int | None:
    if (resume := record.resume) is None:
        return None
    if record.by_index and resume.shuffler_epoch == 0:
        return 0
    earlier = resume.earlier_starts
    varied = len(set(earlier.values())) > 1 or (record.has_shuffler and len(earlier) == 1)
    if varied and resume.surprise > beyond_chance:
        return next((epoch for epoch, start in earlier.items() if start == resume.start), None)
    return None
