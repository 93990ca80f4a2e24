"""What went over the ranks once too often, or not at all."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.metrics import rules
from lightning_ddp_guard.checks.metrics.rules import DoubleSyncedMetric, UngatheredObjects
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, judges
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Frozen, Record, RecordOf


class GlobalSum(Frozen):
    made_at: Line  # by a collective
    logged_at: Line | None
    value: float | None  # before it was summed; None for a step-level key


class SummedKeys(Record):
    made_global: Mapping[str, GlobalSum]
    own_totals: Mapping[str, float] | None = None  # of a rank that has tensor-parallel peers
    peers: int = 1


@judges(SummedKeys, DoubleSyncedMetric)
def judge_sums(records: Sequence[SummedKeys], settings: Settings) -> Outcomes:
    for name, first in records[0].made_global.items():
        column = [record.made_global[name].value for record in records if name in record.made_global]
        values = [value for value in column if value is not None]
        if len(column) == len(records) and not (values and rules.differ(values)):
            yield rules.double_synced(name, len(records), first.made_at, first.logged_at)
    peers = records[0].peers
    for name in (name for name in records[0].own_totals or () if name not in records[0].made_global):
        totals = [(record.own_totals or {}).get(name) for record in records]
        if None not in totals and all(len(alike) % peers == 0 for alike in ranks.groups(totals).values()):
            yield rules.summed_over_peers(name, peers, settings.words)


class Part(Frozen):
    """Of what a gather was given, and does not gather."""

    count: int
    digest: str


class GatherArguments(RecordOf):
    line: Line | None = None
    parts: Mapping[str, Part] | None = None  # by kind


@judges(GatherArguments, UngatheredObjects)
def judge_arguments(records: Sequence[GatherArguments], settings: Settings) -> Outcomes:
    line, by_rank = records[0].line, [record.parts or {} for record in records]
    columns = {kind: [parts.get(kind, Part(0, "")) for parts in by_rank] for kind in by_rank[0]}
    if line and (kind := next((kind for kind, column in columns.items() if not ranks.agree(column)), None)):
        yield rules.ungathered_objects(line, kind, [part.count for part in columns[kind]])


class Predicted(Record):
    returned_as_it_is: bool


@judges(Predicted, UngatheredObjects)
def judge_predictions(records: Sequence[Predicted], settings: Settings) -> Outcomes:
    if all(record.returned_as_it_is for record in records):
        yield rules.one_ranks_predictions(len(records))
