"""Whether the ranks agree on the length of a dataset that they shard."""

import itertools
from collections.abc import Sequence

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.judges.layout import SampledItems, relation
from lightning_ddp_guard.checks.sampling.rules import MismatchedDataset
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Question, RecordOf

UNEVEN = "uneven-batches"


class DatasetSize(RecordOf):
    size: int
    batches: int | None  # in training


class ShowDataset(Question):
    loader: str
    asked: Sequence[int]


class SizedItems(RecordOf):
    size: DatasetSize
    items: SampledItems


@judges(DatasetSize, MismatchedDataset)
def judge_sizes(records: Sequence[DatasetSize], settings: Settings) -> Outcomes:
    if not ranks.agree(sizes := [record.size for record in records]):
        yield ShowDataset(records[0].subject, ranks.one_of_each(sizes))


@judges(SizedItems, MismatchedDataset)
def judge_sized_items(records: Sequence[SizedItems], settings: Settings) -> Outcomes:
    shown, options = [record.items for record in records if record.items.ids], settings.options
    if {relation(*pair) for pair in itertools.combinations(shown, 2)} == {"disjoint"}:
        return  # each rank has data of its own, which is not this fault
    uneven = not ranks.agree(record.size.batches for record in records)
    if not (uneven and options.ignores(UNEVEN, "training batches")):
        sizes = [record.size.size for record in records]
        yield findings.mismatched_dataset(records[0].subject, sizes, uneven, evened=uneven and UNEVEN in options.fix)
