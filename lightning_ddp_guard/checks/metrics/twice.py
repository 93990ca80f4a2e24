"""Finds keys that are summed over the ranks though their value is global already."""

from collections.abc import Iterator

from lightning_ddp_guard.checks.metrics import origins
from lightning_ddp_guard.checks.metrics.judges.gathering import GlobalSum, SummedKeys
from lightning_ddp_guard.checks.metrics.rules import DoubleSyncedMetric
from lightning_ddp_guard.checks.metrics.sums import EpochValues
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS, Context, Observer

MAX_KEYS = 512


class SummedValues(Observer):
    rules = (DoubleSyncedMetric,)
    no_evidence = "no key was summed over the ranks"
    stages = STAGES_WITH_METRICS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._values = EpochValues(self, lambda item: self.in_audited_pass and item.reduction == "sum")
        self._made_at: dict[str, Line | None] = {}  # each key's source is read once

    def observe(self, point: Point) -> Iterator[SummedKeys]:
        if point not in (Point.BATCH, Point.EPOCH_END, Point.EVALUATION_END):
            return
        logs, found = self._values.logs, {}
        summed = [item for item in logs.keys() if item.reduction == "sum" and item.synced and not item.is_object]  # noqa: SIM118
        for item in (item for item in summed[:MAX_KEYS] if not item.own_group):
            line = logs.line_of(item.key)
            if item.key not in self._made_at:
                self._made_at[item.key] = origins.made_global_at(
                    self.job, item.name, line, self.progress.collective_lines
                )
            if made_at := self._made_at[item.key]:
                found[item.name] = GlobalSum(made_at, line, self._values.own_total(item))
        if summed:
            peers = len(self.job.topology.batch)
            plain = (item for item in summed[:MAX_KEYS] if peers > 1 and not item.own_group)
            totals = {item.name: total for item in plain if (total := self._values.own_total(item))}
            yield SummedKeys(found, totals, peers)

    def locate(self, finding: Finding) -> Line | None:
        return self._values.logs.line_of(finding.subject)
