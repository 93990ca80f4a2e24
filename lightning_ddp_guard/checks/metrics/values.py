"""Compares logged values once Lightning has worked them out."""

import math
from typing import Any, TypedDict

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_ddp_guard.checks.metrics import rules, sums
from lightning_ddp_guard.checks.metrics.rules import BiasedMetricMean, UnsyncedMetric, UnsyncedMonitor
from lightning_ddp_guard.compat import results
from lightning_ddp_guard.runtime.check import (
    BATCH,
    CHECKPOINT,
    EPOCH_END,
    EVALUATION_END,
    Check,
    Judgement,
    Passed,
)

OWN_SCHEDULER = "ReduceLROnPlateau"


class Record(TypedDict):
    values: dict[str, float]  # of unsynced keys
    means: dict[str, tuple[float, float]]  # the local sum and count of synced ones
    monitored: dict[str, float | None]
    keys: int


class SyncedValues(Check):
    rules = (UnsyncedMetric, UnsyncedMonitor, BiasedMetricMean)
    no_evidence = "no such value was logged or monitored"
    stages = ("fit", "validate", "test")

    def attach(self) -> None:
        self._sums = sums.LocalSums(self)
        self._sources: dict[str, str] = {}
        self._evaluated: set[str] = set()
        self._logged: dict[str, float | None] = {}
        self._aliases: dict[str, str] = {}

    def observe(self, point: str) -> Record | None:
        if point not in (BATCH, CHECKPOINT, EPOCH_END, EVALUATION_END):
            return None
        items = sums.epoch_items(self.run.trainer) if point in (EPOCH_END, EVALUATION_END) else []
        record: Record = {"values": {}, "means": {}, "monitored": self._monitored(point), "keys": len(items)}
        for item in items:
            name, value = item.epoch_name, sums.scalar(item.epoch_value)
            self._aliases[name] = item.name
            if value is not None and len(record["values"]) + len(record["means"]) < sums.MAX_KEYS:
                self._logged[name] = value
                if not item.synced:
                    record["values"][name] = value
                elif item.reduction == "mean" and (local := self._sums.of(item)):
                    record["means"][name] = local
        return record

    def _monitored(self, point: str) -> dict[str, float | None]:
        trainer = self.run.trainer
        monitors = results.monitors(trainer)
        plateaus = [c.scheduler for c in trainer.lr_scheduler_configs if isinstance(c.scheduler, ReduceLROnPlateau)]
        if not monitors and not plateaus and point in (BATCH, CHECKPOINT):
            return {}
        here = {
            name: item
            for item in results.logged(results.collection(trainer))
            for name in (item.name, item.epoch_name, item.step_name)
        }
        self._sources |= {name: sums.source_of(item) for name, item in here.items()}
        self._evaluated |= set(here) if point == EVALUATION_END else set()
        shown, found = results.monitor_values(trainer), {}
        for monitor in monitors:
            # Only where this monitor acts on what the name holds now, since training and evaluation may share it.
            if {
                BATCH: monitor.each_step and not self.repairs(UnsyncedMonitor),
                CHECKPOINT: monitor.kind == "checkpoint" and (monitor.name in here or monitor.name in self._evaluated),
                EVALUATION_END: True,
                EPOCH_END: monitor.name not in self._evaluated or trainer.val_check_interval == 1.0,
            }[point]:
                stale = point == EVALUATION_END and monitor.name not in here
                found[monitor.name] = None if stale else sums.scalar(shown.get(monitor.name))
        if plateaus and not self.run.module.automatic_optimization and math.isfinite(plateaus[0].best):
            found[OWN_SCHEDULER] = float(plateaus[0].best)
        return found

    def judge(self, point: str, records: list[Record]) -> Judgement:
        kinds = {monitor.name: monitor.kind for monitor in reversed(results.monitors(self.run.trainer))}
        told = set()
        for name in records[0]["monitored"]:
            values = [record["monitored"].get(name) for record in records]
            known = [value for value in values if value is not None]
            if known and (len(known) < len(values) or rules.differ(known)):
                told.add(name)
                yield rules.unsynced_monitor(name, kinds.get(name, "plateau"), values, self._sources.get(name, "step"))
            elif known:
                yield Passed(UnsyncedMonitor)
        for name in records[0]["values"]:
            seen = [record["values"][name] for record in records if name in record["values"]]
            if len(seen) == len(records) and rules.differ(seen) and not told & {name, self._aliases[name]}:
                yield rules.unsynced_metric(name, seen, self._sources.get(name, "step"))
        if all(record["keys"] for record in records):
            yield Passed(UnsyncedMetric)
        for name in records[0]["means"]:
            if all(name in record["means"] for record in records):
                yield self._judge_mean(name, [record["means"][name] for record in records])

    def _judge_mean(self, name: str, parts: list[tuple[float, float]]) -> Any:
        counts, logged = [count for _, count in parts], self._logged[name]
        exact = sum(total for total, _ in parts) / sum(counts) if sum(counts) else 0.0
        if (
            sum(counts) % len(counts)
            and exact
            and math.isfinite(exact)
            and logged is not None
            and rules.differ([logged, exact])
        ):
            return rules.biased_mean(name, logged, exact, counts)
        return Passed(BiasedMetricMean)
