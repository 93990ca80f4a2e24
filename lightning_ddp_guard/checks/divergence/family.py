from lightning_ddp_guard.checks.divergence.config import Configuration
from lightning_ddp_guard.checks.divergence.repair import GradientRepair
from lightning_ddp_guard.checks.divergence.replicas import Replicas
from lightning_ddp_guard.checks.divergence.untrained import OptimizedTensors
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(Configuration, Replicas, OptimizedTensors), repairs=(GradientRepair,))
