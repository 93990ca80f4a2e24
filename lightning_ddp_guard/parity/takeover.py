"""Turning the Trainer that a script asks for into one that fits this run and writes nothing."""

import functools
import importlib
from typing import Any

import torch
from torch import nn

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.compat import parity as compat
from lightning_ddp_guard.compat.layers import BatchNorm
from lightning_ddp_guard.compat.namespaces import classes
from lightning_ddp_guard.parity.records import VALIDATION_BATCHES, Seat, Trace

_UNSET = (
    *(
        "gpus",
        "num_processes",
        "tpu_cores",
        "ipus",
        "auto_select_gpus",
    ),  # Lightning 1.9's ways to pick devices
    *("fast_dev_run", "overfit_batches", "barebones", "profiler", "model_registry"),
    *("min_epochs", "min_steps", "max_time", "val_check_interval", "check_val_every_n_epoch"),
)
_SIDE_EFFECTS = (
    *("Checkpoint", "EarlyStopping", "Timer", "BatchSizeFinder", "LearningRateFinder"),
    *("DeviceStatsMonitor", "ThroughputMonitor", "LearningRateMonitor", "BasePredictionWriter"),
)


def trainer_arguments(namespace: Any, asked: dict[str, Any], seat: Seat, trace: Trace) -> dict[str, Any]:
    given = {name: value for name, value in asked.items() if name not in _UNSET}
    plugins = given.get("plugins") or []
    dropped = (namespace.plugins.ClusterEnvironment, namespace.plugins.LayerSync)
    kept = [p for p in (plugins if isinstance(plugins, list | tuple) else [plugins]) if not isinstance(p, dropped)]
    if seat.world_size > 1 or seat.plan.group_of_one:
        backend = "gloo" if seat.settings.accelerator == "cpu" else "nccl"
        strategy, replaced = compat.ddp_strategy_like(namespace, given.get("strategy"), backend)
        environments = importlib.import_module(f"{namespace.__name__}.plugins.environments")
        kept.append(environments.LightningEnvironment())
        if replaced:
            trace.notes.append(f"The strategy {replaced} was run as plain DDP.")
    else:
        strategy = compat.single_device_strategy(namespace)
    folder = str(seat.file("output"))
    return given | {
        "accelerator": seat.settings.accelerator,
        "devices": seat.world_size,
        "num_nodes": 1,
        "strategy": strategy,
        "plugins": kept,
        "sync_batchnorm": False,
        "logger": given.get("logger") is not False and compat.silent_logger(namespace, folder),
        "default_root_dir": folder,
        "num_sanity_val_steps": 0,
        "limit_val_batches": _validation_limit(given.get("limit_val_batches"), seat),
        "limit_test_batches": VALIDATION_BATCHES,
    }


def _validation_limit(asked: float | None, seat: Seat) -> int:
    if asked == 0 or not seat.plan.validate:
        return 0
    return VALIDATION_BATCHES * (len(seat.plan.recorded) if seat.plan.split_validation else 1)


def asks_for_sync_batchnorm(namespace: Any, asked: dict[str, Any]) -> bool:
    plugins = asked.get("plugins") or []
    listed = plugins if isinstance(plugins, list | tuple) else [plugins]
    return bool(asked.get("sync_batchnorm")) or any(isinstance(p, namespace.plugins.LayerSync) for p in listed)


def prepare_model_on_setup(trainer: Any, sync_batchnorm: bool, seat: Seat, trace: Trace) -> None:
    """Convert BatchNorm where Lightning would: after `configure_model`, before DDP wraps the model."""
    setup = trainer.strategy.setup

    @functools.wraps(setup)
    def convert_and_set_up(*args: Any, **kwargs: Any) -> None:
        model = trainer.lightning_module
        if sync_batchnorm and seat.world_size > 1 and trainer.state.fn == "fit":
            trace.replaced_layers = [name for name, layer in model.named_modules() if _has_own_forward(layer)]
            nn.SyncBatchNorm.convert_sync_batchnorm(model)  # torch's own, so that its losses show too
        if seat.settings.accelerator == "cpu":
            for layer in model.modules():
                if type(layer) is nn.SyncBatchNorm:
                    layer.__class__ = SyncBatchNorm  # type: ignore[assignment]
        if seat.plan.sync_batchnorm and seat.world_size > 1:
            SyncBatchNorm.convert_sync_batchnorm(model)
        torch.set_float32_matmul_precision("highest")  # TF32 would round like a 16-bit type, unseen
        torch.backends.cudnn.allow_tf32 = False
        setup(*args, **kwargs)

    trainer.strategy.setup = convert_and_set_up


def _has_own_forward(layer: nn.Module) -> bool:
    stock = (BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    return isinstance(layer, BatchNorm) and type(layer).forward not in stock


def drop_side_effects(trainer: Any) -> None:
    unwanted = tuple(cls for name in _SIDE_EFFECTS for cls in classes(f"callbacks.{name}"))
    trainer.callbacks[:] = [
        callback
        for callback in trainer.callbacks
        if not isinstance(callback, unwanted)
        and not any(base.__name__ == "SaveConfigCallback" for base in type(callback).__mro__)
    ]
    trainer.save_checkpoint = lambda *_, **__: None


def autocast_dtypes(trainer: Any) -> set[torch.dtype]:
    precision = str(trainer.precision)
    return {torch.bfloat16} if "bf16" in precision else {torch.float16} if "16" in precision else set()
