"""Whether one rank's validation items are among those that another trains on."""

from collections.abc import Sequence

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.rules import SplitLeak
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Question, RecordOf


class ValidationSet(RecordOf):
    digest: str


class ShowValidationItems(Question):
    loader: str
    owner: int


class ValidationItems(RecordOf):
    ids: Sequence[int]  # empty except on the owner


class LookInTraining(Question):
    loader: str
    owner: int
    ids: Sequence[int]


class FoundInTraining(RecordOf):
    owner: int
    sought: int
    hits: int
    coverage: float  # how much of the training set was looked at
    by_content: bool
    comparable: bool = True  # else two sets may number or name their items alike


@judges(ValidationSet)
def choose_owner(records: Sequence[ValidationSet], settings: Settings) -> Outcomes:
    """Where some ranks agree, the odd one out is the one to ask about."""
    yield ShowValidationItems(records[0].subject, next(iter(ranks.odd_ranks([r.digest for r in records])), 0))


@judges(ValidationItems)
def pass_items_on(records: Sequence[ValidationItems], settings: Settings) -> Outcomes:
    yield from (LookInTraining(r.subject, rank, r.ids) for rank, r in enumerate(records) if r.ids)


@judges(FoundInTraining, SplitLeak)
def judge_split(records: Sequence[FoundInTraining], settings: Settings) -> Outcomes:
    first, hits = records[0], [record.hits for record in records]
    coverage = max(record.coverage for record in records)
    needed = max(2 if coverage == 1 else 6, first.sought * coverage / 8)  # a sample hits a few duplicates by chance
    if max(hits) >= needed and hits[first.owner] <= max(hits) / 4:
        yield findings.split_leak(
            "error" if first.by_content else "warning", first.subject, first.owner, hits, first.sought
        )
    elif min(hits) and first.comparable:
        yield findings.split_leak("info", first.subject, first.owner, hits, first.sought)
