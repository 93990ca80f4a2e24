"""BatchNorm on small local batches."""

from lightning_ddp_guard.checks.batchnorm.observe import LocalBatchNorm
from lightning_ddp_guard.checks.batchnorm.repair import BatchNormRepair

CHECKS = (BatchNormRepair, LocalBatchNorm)
