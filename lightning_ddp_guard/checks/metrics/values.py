"""Reads logged values once they are worked out, and what monitors are about to act on."""

import math
from collections.abc import Iterator

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_ddp_guard.checks.metrics.judges.values import LoggedValues, Monitored, Source
from lightning_ddp_guard.checks.metrics.rules import BiasedMetricMean, UnsyncedMetric, UnsyncedMonitor
from lightning_ddp_guard.checks.metrics.sums import EpochValues, scalar, source_of
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.logs import Monitor
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS, Context, Observer

MAX_KEYS = 512
OWN_SCHEDULER = "ReduceLROnPlateau"
_ENDS = (Point.EPOCH_END, Point.EVALUATION_END)


class SyncedValues(Observer):
    """The sanity check's values are left out: they reach no logger and no monitor."""

    rules = (UnsyncedMetric, UnsyncedMonitor, BiasedMetricMean)
    among = "data"
    no_evidence = "no such value was logged or monitored"
    stages = STAGES_WITH_METRICS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._values = EpochValues(self, lambda _: self.in_audited_pass)
        self._sources: dict[str, Source] = {}
        self._evaluated: set[str] = set()

    def observe(self, point: Point) -> Iterator[LoggedValues]:
        if point in (Point.BATCH, Point.CHECKPOINT, *_ENDS) and self.job.phase != "sanity check":
            items = self._values.items()[:MAX_KEYS] if point in _ENDS else []
            values = {item.epoch_name: self._values.read(item) for item in items}
            yield LoggedValues(values, self._monitored(point) | self._own_scheduler())

    def locate(self, finding: Finding) -> Line | None:
        return self._values.logs.line_of(finding.subject) or self.job.line_of("optimizers")

    def _monitored(self, point: Point) -> dict[str, Monitored]:
        logs = self._values.logs
        if not (monitors := logs.monitors()):
            return {}
        watched = {monitor.name for monitor in monitors}
        here = {
            name: source_of(item)
            for item in logs.keys()  # noqa: SIM118
            for name in watched & {item.name, item.epoch_name, item.step_name}
        }
        self._sources |= here
        self._evaluated |= set(here) if point is Point.EVALUATION_END else set()
        found = {}
        for monitor in reversed(monitors):
            if self._acts_now(monitor, point, monitor.name in here):
                stale = point is Point.EVALUATION_END and monitor.name not in here
                value = None if stale else scalar(logs.shown().get(monitor.name))
                found[monitor.name] = Monitored(monitor.kind, self._sources.get(monitor.name, "step"), value)
        return found

    def _acts_now(self, monitor: Monitor, point: Point, logged_here: bool) -> bool:
        """On what the name holds at this point, since training and evaluation may share it."""
        evaluated = monitor.name in self._evaluated
        if point is Point.BATCH:
            return monitor.each_step and not self.settings.repairs(UnsyncedMonitor)
        if point is Point.CHECKPOINT:
            return monitor.kind == "checkpoint" and (logged_here or evaluated)
        trainer = self.job.trainer
        return point is Point.EVALUATION_END or not evaluated or bool(trainer and trainer.validates_at_epoch_end)

    def _own_scheduler(self) -> dict[str, Monitored]:
        """One that the user steps has no declared monitor, but remembers the best value that it was given."""
        stepped_by_hand = () if self.job.automatic_optimization else self.job.schedulers
        best = next((s.scheduler.best for s in stepped_by_hand if isinstance(s.scheduler, ReduceLROnPlateau)), math.inf)
        return {OWN_SCHEDULER: Monitored("plateau", "by hand", float(best))} if math.isfinite(best) else {}
