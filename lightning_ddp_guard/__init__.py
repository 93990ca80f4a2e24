"""Finds the silent faults of multi-GPU Lightning jobs. Importing this registers `strategy="ddp_guard"`.

The names in `__all__`, and `lightning_ddp_guard.pytorch_lightning.DDPGuardStrategy`, are the whole public
interface. Every other module may change.
"""

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.blocks.collectives import gather, global_mean
from lightning_ddp_guard.callbacks import (
    DDPGuard,
    DivergenceGuard,
    HangGuard,
    LossGuard,
    LRScalingGuard,
    MetricSyncGuard,
    QueueGuard,
    SamplerGuard,
    SyncBatchNormGuard,
)
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.preflight.assertion import assert_parity
from lightning_ddp_guard.strategy import DDPGuardStrategy

__all__ = [
    "DDPGuard",
    "DDPGuardError",
    "DDPGuardStrategy",
    "DivergenceGuard",
    "Finding",
    "HangGuard",
    "LRScalingGuard",
    "LossGuard",
    "MetricSyncGuard",
    "QueueGuard",
    "SamplerGuard",
    "SyncBatchNorm",
    "SyncBatchNormGuard",
    "assert_parity",
    "gather",
    "global_mean",
]


def _register() -> None:
    from lightning_ddp_guard.compat.namespaces import NAMESPACES
    from lightning_ddp_guard.strategy import register

    register(DDPGuardStrategy, NAMESPACES[0].strategies.StrategyRegistry)
    if len(NAMESPACES) > 1:
        from lightning_ddp_guard import pytorch_lightning

        register(pytorch_lightning.DDPGuardStrategy, NAMESPACES[1].strategies.StrategyRegistry)


_register()
