"""What is logged, and what acts on it."""

from lightning_ddp_guard.checks.metrics.evaluation import ResetMetrics, UnpaddedEvaluation
from lightning_ddp_guard.checks.metrics.keys import SameLogKeys
from lightning_ddp_guard.checks.metrics.repair import MetricRepair
from lightning_ddp_guard.checks.metrics.values import SyncedValues

# A later check's patches lie outside an earlier one's: keys are compared before values are repaired, and
# samples are counted after they are trimmed.
CHECKS = (SameLogKeys, MetricRepair, SyncedValues, UnpaddedEvaluation, ResetMetrics)
