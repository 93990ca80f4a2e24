from lightning_ddp_guard.checks.sampling.delivery import Delivery
from lightning_ddp_guard.checks.sampling.epoch_repair import EpochRepair
from lightning_ddp_guard.checks.sampling.injection import KeptSampler
from lightning_ddp_guard.checks.sampling.random_repair import RandomStreamRepair
from lightning_ddp_guard.checks.sampling.splits import SameSplit
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(observers=(Delivery, KeptSampler, SameSplit), repairs=(EpochRepair, RandomStreamRepair))
