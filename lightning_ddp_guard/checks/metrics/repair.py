"""Combines the ranks' logged values by name, so that no order and no missing key can hang it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypedDict

import torch

from lightning_ddp_guard.checks.metrics import rules, sums
from lightning_ddp_guard.checks.metrics.exact import ExactEvaluation
from lightning_ddp_guard.checks.metrics.rules import (
    BiasedMetricMean,
    PaddedEvaluation,
    UnsyncedMetric,
    UnsyncedMonitor,
)
from lightning_ddp_guard.compat import ddp, results
from lightning_ddp_guard.compat.patches import Unavailable
from lightning_ddp_guard.compat.results import Logged
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.runtime.check import Check, Judgement, Tell

SETTLE = "logged-values"


class Record(TypedDict):
    sums: dict[str, tuple[float, float, float]]  # by key: the local sum and count, and the value as it stands
    objects: list[str]  # torchmetrics objects that do not sync
    steps: dict[str, float]  # monitored step-level values


class MetricRepair(Check):
    rules = (UnsyncedMetric, UnsyncedMonitor, BiasedMetricMean, PaddedEvaluation)
    is_repair = True
    stages = ("fit", "validate", "test")

    def attach(self) -> None:
        run = self.run
        self._sums = sums.LocalSums(self)
        self._settled: dict[str, Any] = {}  # the value that each key was last left with
        self._items: dict[str, Logged] = {}
        self._changed = False
        trims = self.repairs(PaddedEvaluation) and not ddp.why_data_is_shared(run.trainer)
        self._exact = None
        with suppress(Unavailable):  # the other repairs work without it
            self._exact = ExactEvaluation(self) if trims else None
        results.around_final_reads(run.trainer, run.patches, self._final_read)
        if run.stage == "fit":
            results.before_monitors_act(run.trainer, run.patches, run.shielded(self, self._settle))

    def _final_read(self, original: Callable[[], Any]) -> Any:
        values, self._changed = original(), False
        self.run.shielded(self, self._settle)()
        return original() if self._changed else values

    def _settle(self) -> None:
        trainer = self.run.trainer
        self._items = {i.key: i for i in sums.epoch_items(trainer) if self._settled.get(i.key) is not i.epoch_value}
        record: Record = {"sums": {}, "objects": [], "steps": {}}
        for key, item in self._items.items():
            local, value = self._sums.of(item), sums.scalar(item.epoch_value)
            if item.metric is not None:
                record["objects"] += [] if item.synced else [key]
            elif local and value is not None:
                record["sums"][key] = (*local, value)
        epoch_names = {name for item in sums.epoch_items(trainer) for name in (item.name, item.epoch_name)}
        for name in {monitor.name for monitor in results.monitors(trainer)} - epoch_names:
            if (value := sums.scalar(results.monitor_values(trainer).get(name))) is not None:
                record["steps"][name] = value
        self.run.meet(self, SETTLE, record)
        self._settled |= {key: item.epoch_value for key, item in self._items.items()}

    def _rule_for(self, *names: str) -> type[Rule] | None:
        """The rule under which an unsynced value may be repaired."""
        monitored = {monitor.name for monitor in results.monitors(self.run.trainer)} & set(names)
        rule, subject = (UnsyncedMonitor, min(monitored)) if monitored else (UnsyncedMetric, names[0])
        wanted = monitored or not rules.is_local_by_nature(subject)
        return rule if wanted and self.repairs(rule) and self.considers(rule, subject) else None

    def judge(self, point: str, records: list[Any]) -> Judgement:
        if point != SETTLE:
            assert self._exact is not None
            yield from self._exact.judge(point, records)
            return
        told: dict[str, Any] = {"sums": {}, "objects": [], "steps": {}}
        for part, keys in records[0].items():
            for key in (key for key in keys if all(key in record[part] for record in records)):
                if part == "sums":
                    yield from self._combine(self._items[key], [record[part][key] for record in records], told)
                elif part == "objects":
                    item = self._items[key]
                    if rule := self._rule_for(item.epoch_name, item.name):
                        told[part].append(key)
                        yield self._repaired(rule, item.epoch_name, "computed over all ranks", "object")
                elif not rules.is_score(key) and (rule := self._rule_for(key)):
                    values = [record[part][key] for record in records]
                    if rules.differ(values):
                        told[part][key] = sum(values) / len(values)
                        yield self._repaired(rule, key, "averaged over the ranks before the monitor reads it", "step")
        if any(told.values()):
            yield Tell({SETTLE: told})

    def _combine(self, item: Logged, parts: list[tuple[float, float, float]], told: dict[str, Any]) -> Judgement:
        totals, counts, values = zip(*parts)
        if item.reduction == "mean":
            exact = sum(totals) / sum(counts) if sum(counts) else values[0]
        else:
            exact = {"sum": sum(totals), "max": max(totals), "min": min(totals)}[item.reduction]
        name = item.epoch_name
        if not item.synced:
            rule = None if rules.is_score(name) else self._rule_for(name, item.name)
            if rule and rules.differ(values):
                told["sums"][item.key] = exact
                yield self._repaired(rule, name, f"the {item.reduction} over all ranks", sums.source_of(item))
        elif self._exact is not None and self._exact.active and not self.run.trainer.training:
            told["sums"][item.key] = exact
        elif self.repairs(BiasedMetricMean) and self.considers(BiasedMetricMean, name):
            if item.reduction == "mean" and sum(counts) % len(counts) and rules.differ([values[0], exact]):
                told["sums"][item.key] = exact
                message = f"This mean is now exact: {exact:.6g}, where Lightning's rounded count gave {values[0]:.6g}."
                yield BiasedMetricMean.repair(name, message, fix="log a torchmetrics.MeanMetric")

    def _repaired(self, rule: type[Rule], name: str, what: str, source: str) -> Any:
        return rule.repair(name, f"This value is now {what}.", fix=rules.how_to_sync(name, source))

    def hear(self, message: dict[str, Any]) -> None:
        if SETTLE not in message:
            assert self._exact is not None
            self._exact.hear(message)
            return
        told, self._changed = message[SETTLE], True
        for key, value in told["sums"].items():
            self._items[key].epoch_value = torch.full_like(self._items[key].epoch_value, value)
        for key in told["objects"]:
            results.compute_synced(self._items[key])
        for name, value in told["steps"].items():
            results.replace_step_value(self.run.trainer, name, value)
