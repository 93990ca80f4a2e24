"""Finds the silent faults of multi-GPU jobs. Importing this registers `strategy="ddp_guard"`.

The names in `__all__`, and `lightning_ddp_guard.pytorch_lightning.DDPGuardStrategy`, are the whole public
interface. Every other module may change. Each name is loaded when it is first used, so this imports no torch.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import TYPE_CHECKING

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


_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def _register_after_lightning() -> None:
    from wrapt import register_post_import_hook

    for namespace in _NAMESPACES:
        register_post_import_hook(lambda _: import_module(f"{__name__}.strategy"), namespace)


class _UntilLightning:
    """Importing wrapt would take a third of the time of `ddp-guard --help`."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in _NAMESPACES or self not in sys.meta_path:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _register_after_lightning()
        return find_spec(name)


if sys.modules.keys() & _NAMESPACES:
    _register_after_lightning()
else:
    sys.meta_path.insert(0, _UntilLightning())
