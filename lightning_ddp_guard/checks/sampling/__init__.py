"""Which samples reach which rank, and in which order."""

from lightning_ddp_guard.checks.sampling.delivery import Delivery
from lightning_ddp_guard.checks.sampling.injection import KeptSampler
from lightning_ddp_guard.checks.sampling.repair import EpochRepair, StreamRepair
from lightning_ddp_guard.checks.sampling.splits import SameSplit

CHECKS = (EpochRepair, StreamRepair, KeptSampler, Delivery, SameSplit)
