from lightning_ddp_guard.checks.loss.backwards import BackwardPasses, LossConnection
from lightning_ddp_guard.checks.loss.finite import LossValues
from lightning_ddp_guard.checks.loss.gathers import GatheredTensors
from lightning_ddp_guard.checks.loss.weights import LossWeights
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(LossConnection, GatheredTensors, LossWeights, BackwardPasses, LossValues))
