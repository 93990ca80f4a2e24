"""Whether a resumed epoch goes on where it was saved."""

from collections.abc import Sequence

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.rules import ResumeReplaysData
from lightning_ddp_guard.core.judge import Declined, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Message, Record, RecordOf


class FirstBatch(RecordOf):
    """Of one loader, in this fit."""

    resumed: bool
    epoch: int
    number: int  # in its epoch
    batches: float  # of the epoch
    starts_over: bool | None  # None where that cannot be told


@judges(FirstBatch, ResumeReplaysData)
def judge_first_batch(records: Sequence[FirstBatch], settings: Settings) -> Outcomes:
    """A checkpoint knows rank 0's batches, so its word counts."""
    first = records[0]
    if not first.resumed:
        yield Undecided(ResumeReplaysData, "the fit was not resumed")
    elif first.number and first.starts_over:
        yield findings.resume_replays(first.subject, first.epoch, first.number, first.batches)
    elif first.number and first.starts_over is None:
        yield Undecided(ResumeReplaysData, "the checkpoint does not tell how its epoch began")


class ResumePlan(Record):
    done: int = 0  # batches of the epoch
    begins_again: bool = False  # from rank 0
    obstacle: str = ""


class SkipBatches(Message):
    count: int


@judges(ResumePlan)
def judge_plan(records: Sequence[ResumePlan], settings: Settings) -> Outcomes:
    if (first := records[0]).obstacle:
        yield Declined(ResumeReplaysData, first.obstacle)
    elif first.begins_again and all(record.done == first.done for record in records):
        yield SkipBatches(first.done)
        yield findings.resume_repaired(first.done)
