"""Whether logged values agree between ranks, and what they would be if they were combined exactly."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

from lightning_ddp_guard.checks.metrics import rules
from lightning_ddp_guard.checks.metrics.rules import BiasedMetricMean, UnsyncedMetric, UnsyncedMonitor
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.judge import Declined, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Frozen, Message, Record
from lightning_ddp_guard.core.rule import Rule

Entry = TypeVar("Entry")
# What was logged, where, or how.
Source = Literal["object", "step", "epoch", "rank_zero_only", "own group", "synced", "by hand"]
Nature = Literal["", "meter", "mean"]  # read from a clock or a memory counter; the plain mean of the steps' values


class EpochValue(Frozen):
    """One key on one rank."""

    names: tuple[str, str]  # of the epoch value, and as it was logged
    source: Source
    synced: bool
    value: float | None  # None for an object whose result is no single number
    reduction: str = "mean"
    sums: tuple[float, float] | None = None  # this rank's running value and its weight
    nature: Nature = ""  # from rank 0, for a number that is not synced


class Monitored(Frozen):
    kind: str
    source: Source
    value: float | None  # None where this rank has not logged it


class LoggedValues(Record):
    values: Mapping[str, EpochValue]
    monitored: Mapping[str, Monitored]


def _on_all_ranks(by_rank: Sequence[Mapping[str, Entry]]) -> dict[str, list[Entry]]:
    return {key: [entries[key] for entries in by_rank] for key in by_rank[0] if all(key in e for e in by_rank)}


def _numbers(column: Sequence[EpochValue]) -> list[float]:
    """Empty unless every rank has one."""
    numbers = [entry.value for entry in column if entry.value is not None]
    return numbers if len(numbers) == len(column) else []


def _exact(column: Sequence[EpochValue]) -> float | None:
    parts = [entry.sums for entry in column if entry.sums]
    if len(parts) < len(column):
        return None
    totals, weight = [total for total, _ in parts], sum(count for _, count in parts)
    if column[0].reduction == "mean":
        return sum(totals) / weight if weight else None
    return {"sum": sum(totals), "max": max(totals), "min": min(totals)}.get(column[0].reduction)


def _bias(column: Sequence[EpochValue]) -> tuple[float, float] | None:
    """The logged mean and the exact one, where the rounded count sets them apart."""
    logged, exact = column[0].value, _exact(column)
    rounded = column[0].reduction == "mean" and sum(entry.sums[1] for entry in column if entry.sums) % len(column)
    if rounded and logged is not None and exact and math.isfinite(exact) and rules.differ([logged, exact]):
        return logged, exact
    return None


@judges(LoggedValues, UnsyncedMetric, UnsyncedMonitor, BiasedMetricMean)
def judge_values(records: Sequence[LoggedValues], settings: Settings) -> Outcomes:
    acted_on = _unsynced_monitors(records)
    columns = list(_on_all_ranks([record.values for record in records]).values())
    yield from acted_on
    for column in columns:
        first, name = column[0], column[0].names[0]
        if first.synced and (bias := _bias(column)):
            yield rules.biased_mean(name, *bias, [entry.sums[1] for entry in column if entry.sums])
        elif not first.synced and (numbers := _numbers(column)) and rules.differ(numbers):
            if not any(finding.subject in first.names for finding in acted_on):
                yield rules.unsynced_metric(name, numbers, first.source, first.nature == "meter")
    yield from _without_evidence(records, columns)


def _without_evidence(records: Sequence[LoggedValues], columns: Sequence[Sequence[EpochValue]]) -> Outcomes:
    if not all(record.values for record in records):
        yield Undecided(UnsyncedMetric)
    if all(monitored.value is None for monitored in records[0].monitored.values()):
        yield Undecided(UnsyncedMonitor)
    if not any(first.synced and first.sums and first.reduction == "mean" for first, *_ in columns):
        yield Undecided(BiasedMetricMean)


def _unsynced_monitors(records: Sequence[LoggedValues]) -> list[Finding]:
    found = []
    for name, first in records[0].monitored.items():
        values = [record.monitored[name].value if name in record.monitored else None for record in records]
        known = [value for value in values if value is not None]
        if known and (len(known) < len(values) or rules.differ(known)):
            found.append(rules.unsynced_monitor(name, first.kind, values, first.source))
    return found


class UnsettledValues(Record):
    values: Mapping[str, EpochValue]  # by key
    steps: Mapping[str, float]  # monitored step-level values
    monitored: Sequence[str]
    exact: bool  # the evaluation has no padding, so the loop's own reduction is off or weighs the ranks wrongly


class ComputeOverRanks(Message):
    key: str


class SetEpochValue(Message):
    key: str
    value: float


class SetStepValue(Message):
    name: str
    value: float


@judges(UnsettledValues)
def settle_values(records: Sequence[UnsettledValues], settings: Settings) -> Outcomes:
    """By name, so that no order and no missing key can hang it."""
    monitored = records[0].monitored
    for key, column in _on_all_ranks([record.values for record in records]).items():
        if column[0].synced:
            yield from _settle_synced(key, column, records[0].exact, settings)
        elif (rule := _repairable_under(column[0].names, monitored, settings)) and (
            rule is UnsyncedMonitor or column[0].nature != "meter"
        ):
            yield from _settle_unsynced(key, column, rule)
    for name, values in _on_all_ranks([record.steps for record in records]).items():
        if (
            not rules.is_score(name)
            and rules.differ(values)
            and (rule := _repairable_under([name], monitored, settings))
        ):
            yield SetStepValue(name, sum(values) / len(values))
            yield _repaired(rule, name, "averaged over the ranks before the monitor reads it", "step")


def _repairable_under(names: Sequence[str], monitored: Sequence[str], settings: Settings) -> type[Rule] | None:
    if watched := set(names) & set(monitored):
        return UnsyncedMonitor if settings.repairs(UnsyncedMonitor, min(watched)) else None
    return UnsyncedMetric if settings.repairs(UnsyncedMetric, names[0]) else None


def _settle_synced(key: str, column: Sequence[EpochValue], is_exact: bool, settings: Settings) -> Outcomes:
    name = column[0].names[0]
    if is_exact and (exact := _exact(column)) is not None:
        yield SetEpochValue(key, exact)
    elif settings.repairs(BiasedMetricMean, name) and (bias := _bias(column)):
        yield SetEpochValue(key, bias[1])
        message = f"This mean is now exact: {bias[1]:.6g}, where Lightning's rounded count gave {bias[0]:.6g}."
        yield BiasedMetricMean.repair(name, message, fix="log a torchmetrics.MeanMetric")


def _settle_unsynced(key: str, column: Sequence[EpochValue], rule: type[Rule]) -> Outcomes:
    first, name, numbers = column[0], column[0].names[0], _numbers(column)
    if first.source == "object":
        yield ComputeOverRanks(key)
        yield _repaired(rule, name, "computed over all ranks", "object")
    elif not numbers or not rules.differ(numbers) or (exact := _exact(column)) is None:
        return
    elif rules.is_score(name) or (first.source == "epoch" and first.reduction == "mean" and not first.nature):
        yield Declined(rule, f"{name} may be a score whose average over the ranks is not the score")
    else:
        yield SetEpochValue(key, exact)
        yield _repaired(rule, name, f"the {first.reduction} over all ranks", first.source)


def _repaired(rule: type[Rule], name: str, what: str, source: Source) -> Finding:
    return rule.repair(name, f"This value is now {what}.", fix=rules.how_to_sync(name, source))
