from lightning_ddp_guard.checks.sampling.delivery import Delivery
from lightning_ddp_guard.checks.sampling.epoch_repair import EpochRepair
from lightning_ddp_guard.checks.sampling.evaluation import EvaluationData
from lightning_ddp_guard.checks.sampling.injection import KeptSampler
from lightning_ddp_guard.checks.sampling.peer_inputs import PeerInputs
from lightning_ddp_guard.checks.sampling.random_repair import RandomStreamRepair
from lightning_ddp_guard.checks.sampling.resume_repair import ResumeRepair
from lightning_ddp_guard.checks.sampling.sizes import DatasetSizes
from lightning_ddp_guard.checks.sampling.splits import SameSplit
from lightning_ddp_guard.engine.plan import Family

FAMILY = Family(
    observers=(EvaluationData, Delivery, DatasetSizes, KeptSampler, SameSplit, PeerInputs),
    repairs=(EpochRepair, RandomStreamRepair, ResumeRepair),
)
