"""Whether an evaluation scores each sample once, from a clean state."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.metrics import rules
from lightning_ddp_guard.checks.metrics.rules import PaddedEvaluation, UnresetMetric
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Declined, Outcomes, Settings, judges
from lightning_ddp_guard.core.logs import KeyTemplate
from lightning_ddp_guard.core.record import Frozen, Message, Record, RecordOf


class Scored(RecordOf):
    """One whole pass over an evaluation loader."""

    count: int
    size: int  # of the set
    sharded: bool
    batch: int
    testing: bool


@judges(Scored, PaddedEvaluation)
def judge_padding(records: Sequence[Scored], settings: Settings) -> Outcomes:
    first, counts = records[0], [record.count for record in records]
    one_set = all(record.size == first.size and record.sharded for record in records)
    if one_set and 0 < sum(counts) - first.size < len(records) * first.batch:
        declined = settings.repairs(PaddedEvaluation)
        yield rules.padded_evaluation(first.subject, first.size, counts, first.testing, declined)


class CarriedUpdates(Record):
    """Of the torchmetrics objects that an evaluation updated and computed, those that began with some."""

    by_metric: Mapping[str, int]


@judges(CarriedUpdates, UnresetMetric)
def judge_resets(records: Sequence[CarriedUpdates], settings: Settings) -> Outcomes:
    carried = {name: count for record in reversed(records) for name, count in record.by_metric.items()}
    yield from (rules.unreset_metric(name, count) for name, count in carried.items())


class PaddedSets(Record):
    sizes: Sequence[int]  # the real size of each loader's set; 0 where there is no padding to drop
    uneven: bool  # some rank would have one batch fewer
    obstacle: str = ""


class DropPadding(Message):
    pass


@judges(PaddedSets)
def plan_exact_evaluation(records: Sequence[PaddedSets], settings: Settings) -> Outcomes:
    if obstacle := next((record.obstacle for record in records if record.obstacle), ""):
        yield Declined(PaddedEvaluation, obstacle)
    elif not ranks.agree(records):
        yield Declined(PaddedEvaluation, "the ranks evaluate sets of different sizes")
    else:
        yield DropPadding()


class ListState(Frozen):
    """A torchmetrics state that grows by a tensor at each update."""

    metric: str
    state: str
    dtype: str
    shape: Sequence[int]  # of a row


class WhatWasLogged(Record):
    keys: Mapping[str, KeyTemplate]
    lists: Sequence[ListState]


class LogLikeThis(Message):
    example: WhatWasLogged


@judges(WhatWasLogged)
def share_example(records: Sequence[WhatWasLogged], settings: Settings) -> Outcomes:
    """Rank 0 always has a batch, so it says which keys and which kinds of state a rank without one needs."""
    yield LogLikeThis(records[0])
