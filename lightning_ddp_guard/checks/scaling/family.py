from lightning_ddp_guard.checks.scaling.efficiency import GradientNoise
from lightning_ddp_guard.checks.scaling.launch import Launch
from lightning_ddp_guard.checks.scaling.lengths import RunLengths
from lightning_ddp_guard.checks.scaling.rates import LearningRates
from lightning_ddp_guard.checks.scaling.repair import RateRepair
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(Launch, LearningRates, RunLengths, GradientNoise), repairs=(RateRepair,))
