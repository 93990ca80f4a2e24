"""Replaces logged values with ones that are combined over the ranks, before anything reads them."""

from lightning_ddp_guard.checks.metrics.exact import EvaluationIsExact
from lightning_ddp_guard.checks.metrics.judges.values import (
    ComputeOverRanks,
    SetEpochValue,
    SetStepValue,
    UnsettledValues,
)
from lightning_ddp_guard.checks.metrics.rules import BiasedMetricMean, PaddedEvaluation, UnsyncedMetric, UnsyncedMonitor
from lightning_ddp_guard.checks.metrics.sums import EpochValues, scalar
from lightning_ddp_guard.core.events import FinalRead, MonitorReads
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS
from lightning_ddp_guard.engine.repair import Repair


class MetricRepair(Repair):
    rules = (UnsyncedMetric, UnsyncedMonitor, BiasedMetricMean, PaddedEvaluation)
    among = "data"
    stages = STAGES_WITH_METRICS

    def obstacle(self) -> str:
        return "" if self.job.trainer else "it needs a Lightning Trainer"

    def apply(self) -> None:
        self._values = EpochValues(self, lambda _: True)
        self._settled: dict[str, object] = {}  # the value that each key was last left with
        self._exact = False
        self.listen(EvaluationIsExact, self._note_exactness)
        self.listen(FinalRead, lambda read: self._settle() if read.done else None)
        self.listen(MonitorReads, lambda _: self._settle())

    def _note_exactness(self, evaluation: EvaluationIsExact) -> None:
        self._exact = evaluation.exact

    def _settle(self) -> None:
        if self.job.phase == "sanity check":
            return
        logs, items = self._values.logs, self._values.items()
        fresh = [item for item in items if self._settled.get(item.key) is not item.epoch_value]
        monitored = {monitor.name for monitor in logs.monitors()}
        step_level = monitored - {name for item in items for name in (item.name, item.epoch_name)}
        record = UnsettledValues(
            values={item.key: self._values.read(item) for item in fresh if not (item.is_object and item.synced)},
            steps={name: value for name in sorted(step_level) if (value := scalar(logs.shown().get(name))) is not None},
            monitored=sorted(monitored),
            exact=self._exact and self.job.phase != "training",
        )
        self.meet("logged-values", record, wait=_patience(record))
        self._settled |= {item.key: item.epoch_value for item in fresh}

    def hear(self, message: Message | Memo) -> None:
        editor = self.controls.logs
        if isinstance(message, SetEpochValue):
            editor.set_epoch_value(message.key, message.value)
        elif isinstance(message, SetStepValue):
            editor.set_step_value(message.name, message.value)
        elif isinstance(message, ComputeOverRanks):
            editor.compute_over_ranks(message.key)


def _patience(record: UnsettledValues) -> Wait:
    """The round may stand in for a reduction, or lead up to a monitor's decision. The job waits for those too."""
    decides = record.steps or any(not v.synced and set(v.names) & set(record.monitored) for v in record.values.values())
    return Wait.AS_THE_JOB_WOULD if record.exact or decides else Wait.WHILE_THEY_WORK if record.values else Wait.BRIEFLY
