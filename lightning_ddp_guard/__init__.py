"""Finds the silent faults of multi-GPU jobs. Importing this registers `strategy="ddp_guard"`.

The names in `__all__`, and `lightning_ddp_guard.pytorch_lightning.DDPGuardStrategy`, are the whole public
interface. Every other module may change. Each name is loaded when it is first used, so this imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from lightning_ddp_guard.blocks.accumulation import AccumulatedMean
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
    from lightning_ddp_guard.preflight.assertion import assert_check, assert_parity
    from lightning_ddp_guard.strategy import DDPGuardStrategy
    from lightning_ddp_guard.watching import watch

__all__ = [
    "AccumulatedMean",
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
    "assert_check",
    "assert_parity",
    "gather",
    "global_mean",
    "watch",
]

_MODULES = {name: "callbacks" for name in __all__ if name.endswith("Guard")} | {
    "AccumulatedMean": "blocks.accumulation",
    "DDPGuardError": "core.finding",
    "DDPGuardStrategy": "strategy",
    "Finding": "core.finding",
    "SyncBatchNorm": "blocks.batchnorm",
    "assert_check": "preflight.assertion",
    "assert_parity": "preflight.assertion",
    "gather": "blocks.collectives",
    "global_mean": "blocks.collectives",
    "pytorch_lightning": "pytorch_lightning",
    "watch": "watching",
}


def _load(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES[name]}")
    globals()[name] = module if name == _MODULES[name] else getattr(module, name)
    return globals()[name]


if not TYPE_CHECKING:  # a type checker would then accept any name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


for _namespace in ("lightning.pytorch", "pytorch_lightning"):
    register_post_import_hook(lambda _: import_module(f"{__name__}.strategy"), _namespace)
