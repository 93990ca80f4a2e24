"""Whether the ranks are still copies of each other."""

from lightning_ddp_guard.checks.divergence.config import SameConfig
from lightning_ddp_guard.checks.divergence.repair import GradientRepair
from lightning_ddp_guard.checks.divergence.replicas import SameReplicas

CHECKS = (SameConfig, GradientRepair, SameReplicas)
