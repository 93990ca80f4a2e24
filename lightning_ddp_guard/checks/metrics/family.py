from lightning_ddp_guard.checks.metrics.evaluation import ResetMetrics, UnpaddedEvaluation
from lightning_ddp_guard.checks.metrics.exact import ExactEvaluation
from lightning_ddp_guard.checks.metrics.keys import SameLogKeys
from lightning_ddp_guard.checks.metrics.objects import GatheredObjects
from lightning_ddp_guard.checks.metrics.repair import MetricRepair
from lightning_ddp_guard.checks.metrics.twice import SummedValues
from lightning_ddp_guard.checks.metrics.values import SyncedValues
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(
    observers=(SameLogKeys, SyncedValues, SummedValues, GatheredObjects, UnpaddedEvaluation, ResetMetrics),
    repairs=(MetricRepair, ExactEvaluation),
)
