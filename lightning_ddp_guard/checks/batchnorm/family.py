from lightning_ddp_guard.checks.batchnorm.observe import BatchNormInputs, Conversion
from lightning_ddp_guard.checks.batchnorm.repair import BatchNormRepair
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(Conversion, BatchNormInputs), repairs=(BatchNormRepair,))
