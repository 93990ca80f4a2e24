"""Turning the Trainer that a script asks for into one that fits this run and writes nothing."""

import functools
import importlib
from collections.abc import Callable, Mapping
from types import ModuleType

import torch
from torch import nn

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import Callback, LightningModule, Trainer, classes
from lightning_ddp_guard.preflight.record.records import VALIDATION_BATCHES, ProcessRecord, ProcessSpec
from lightning_ddp_guard.taps.layers import BatchNorm

_UNSET = (
    *("gpus", "num_processes", "tpu_cores", "ipus", "auto_select_gpus"),  # Lightning 1.9's ways to pick devices
    *("fast_dev_run", "overfit_batches", "barebones", "profiler", "model_registry"),
    *("min_epochs", "min_steps", "max_time", "val_check_interval", "check_val_every_n_epoch"),
)
_SIDE_EFFECTS = (
    *("Checkpoint", "EarlyStopping", "Timer", "BatchSizeFinder", "LearningRateFinder"),
    *("DeviceStatsMonitor", "ThroughputMonitor", "LearningRateMonitor", "BasePredictionWriter"),
)


def trainer_arguments(
    namespace: ModuleType, asked: Mapping[str, object], spec: ProcessSpec, record: ProcessRecord
) -> dict[str, object]:
    given = {name: value for name, value in asked.items() if name not in _UNSET}
    dropped = (namespace.plugins.ClusterEnvironment, namespace.plugins.LayerSync)
    kept = [p for p in _plugins(asked) if not isinstance(p, dropped)]
    if spec.world_size > 1 or spec.run.with_process_group:
        backend = "gloo" if spec.accelerator == "cpu" else "nccl"
        strategy, replaced = internals.ddp_strategy_like(namespace, given.get("strategy"), backend)
        environments = importlib.import_module(f"{namespace.__name__}.plugins.environments")
        kept.append(environments.LightningEnvironment())
        if replaced:
            record.notes.append(f"The strategy {replaced} was run as plain DDP.")
    else:
        strategy = internals.single_device_strategy(namespace)
        kept += internals.precision_plugins_of(given.get("strategy"))
    folder = str(spec.file("output"))
    return given | {
        "accelerator": spec.accelerator,
        "devices": spec.world_size,
        "num_nodes": 1,
        "strategy": strategy,
        "plugins": kept,
        "sync_batchnorm": False,
        "logger": given.get("logger") is not False and internals.silent_logger(namespace, folder),
        "default_root_dir": folder,
        "num_sanity_val_steps": 0,
        "limit_val_batches": _validation_limit(given.get("limit_val_batches"), spec),
        "limit_test_batches": VALIDATION_BATCHES,
    }


def _plugins(asked: Mapping[str, object]) -> list[object]:
    plugins = asked.get("plugins") or []
    return list(plugins) if isinstance(plugins, list | tuple) else [plugins]


def _validation_limit(asked: object, spec: ProcessSpec) -> int:
    if asked == 0 or not spec.run.validate:
        return 0
    return VALIDATION_BATCHES * (len(spec.run.recorded) if spec.run.split_validation else 1)


def asks_for_sync_batchnorm(namespace: ModuleType, asked: Mapping[str, object]) -> bool:
    return bool(asked.get("sync_batchnorm")) or any(isinstance(p, namespace.plugins.LayerSync) for p in _plugins(asked))


def prepare_model_on_setup(trainer: Trainer, sync_batchnorm: bool, spec: ProcessSpec, record: ProcessRecord) -> None:
    """Convert BatchNorm where Lightning would: after `configure_model`, before DDP wraps the model."""
    setup: Callable[..., None] = trainer.strategy.setup

    @functools.wraps(setup)
    def convert_and_set_up(*args: object, **kwargs: object) -> None:
        model = trainer.lightning_module
        record.job.asks_for_sync_batchnorm = sync_batchnorm
        record.job.batchnorms_with_own_forward = [n for n, layer in model.named_modules() if _has_own_forward(layer)]
        if sync_batchnorm and spec.world_size > 1 and trainer.state.fn == "fit":
            nn.SyncBatchNorm.convert_sync_batchnorm(model)  # torch's own, so that its losses show too
        if spec.accelerator == "cpu":
            for layer in model.modules():
                if type(layer) is nn.SyncBatchNorm:
                    layer.__class__ = SyncBatchNorm  # type: ignore[assignment]
        if spec.run.sync_batchnorm and spec.world_size > 1:
            SyncBatchNorm.convert_sync_batchnorm(model)
        torch.set_float32_matmul_precision("highest")  # TF32 would round like a 16-bit type, unseen
        torch.backends.cudnn.allow_tf32 = False
        setup(*args, **kwargs)

    trainer.strategy.setup = convert_and_set_up  # type: ignore[method-assign]


def _has_own_forward(layer: nn.Module) -> bool:
    stock = (BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    return isinstance(layer, BatchNorm) and type(layer).forward not in stock


class DropSideEffects(Callback):
    """Removes the callbacks that write files or end a run."""

    def attach(self, trainer: Trainer) -> None:
        self._drop(trainer)
        internals.callbacks_of(trainer).insert(0, self)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._drop(trainer)  # now with those from configure_callbacks

    def _drop(self, trainer: Trainer) -> None:
        unwanted = tuple(cls for name in _SIDE_EFFECTS for cls in classes(f"callbacks.{name}"))
        callbacks = internals.callbacks_of(trainer)
        callbacks[:] = [
            callback
            for callback in callbacks
            if not isinstance(callback, unwanted)
            and not any(base.__name__ == "SaveConfigCallback" for base in type(callback).__mro__)
        ]
        trainer.save_checkpoint = lambda *_, **__: None  # type: ignore[method-assign]
