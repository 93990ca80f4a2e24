from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.blocks.collectives import gather, global_mean
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
