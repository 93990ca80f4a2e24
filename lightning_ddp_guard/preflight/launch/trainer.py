"""Turning the Trainer that a script asks for into one that fits this run."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from torch import nn

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import Callback, LightningModule, Trainer, classes
from lightning_ddp_guard.preflight.launch.laptop.world import World
from lightning_ddp_guard.preflight.record.records import VALIDATION_BATCHES, ProcessRecord, ProcessSpec, Seat
from lightning_ddp_guard.taps.layers import BatchNorm

_UNSET = (
    *("gpus", "num_processes", "tpu_cores", "ipus", "auto_select_gpus"),  # Lightning 1.9's ways to pick devices
    *("fast_dev_run", "overfit_batches", "barebones", "profiler", "model_registry"),
    *("min_epochs", "min_steps", "max_time", "val_check_interval", "check_val_every_n_epoch"),
)


def trainer_arguments(
    namespace: ModuleType, asked: Mapping[str, object], seat: Seat, world: World
) -> dict[str, object]:
    given = {name: value for name, value in asked.items() if name not in _UNSET}
    dropped = (namespace.plugins.ClusterEnvironment, namespace.plugins.LayerSync)
    kept = [p for p in _plugins(asked) if not isinstance(p, dropped)]
    if seat.has_group:
        backend = "gloo" if seat.accelerator == "cpu" else "nccl"
        meshed = world.fit_strategy(given.get("strategy"), given.get("devices"), given.get("num_nodes"))
        strategy = meshed or internals.ddp_strategy_like(namespace, given.get("strategy"), backend)
        environments = importlib.import_module(f"{namespace.__name__}.plugins.environments")
        kept.append(environments.LightningEnvironment())
    else:
        strategy = internals.single_device_strategy(namespace)
        kept += internals.precision_plugins_of(given.get("strategy"))
    folder = str(seat.folder / "output")
    return given | {
        "accelerator": seat.accelerator,
        "devices": seat.world_size,
        "num_nodes": 1,
        "strategy": strategy,
        "plugins": kept,
        "sync_batchnorm": False,
        "logger": given.get("logger") is not False and internals.silent_logger(namespace, folder),
        "default_root_dir": folder,
        "num_sanity_val_steps": 0,
        "limit_val_batches": 0 if given.get("limit_val_batches") == 0 else VALIDATION_BATCHES * 4,
        "limit_test_batches": VALIDATION_BATCHES,
    }


def _plugins(asked: Mapping[str, object]) -> list[object]:
    plugins = asked.get("plugins") or []
    return list(plugins) if isinstance(plugins, list | tuple) else [plugins]


def _asks_for_sync_batchnorm(namespace: ModuleType, asked: Mapping[str, object]) -> bool:
    return bool(asked.get("sync_batchnorm")) or any(isinstance(p, namespace.plugins.LayerSync) for p in _plugins(asked))


def _before_setup(trainer: Trainer, act: Callable[[LightningModule], object]) -> None:
    """After `configure_model`, and before DDP wraps the model."""
    setup: Callable[..., None] = trainer.strategy.setup

    @functools.wraps(setup)
    def act_and_set_up(*args: object, **kwargs: object) -> None:
        act(trainer.lightning_module)
        setup(*args, **kwargs)

    trainer.strategy.setup = act_and_set_up  # type: ignore[method-assign]


def convert_batchnorm_on_setup(
    namespace: ModuleType, trainer: Trainer, asked: Mapping[str, object], seat: Seat
) -> None:
    """Lightning does that itself, with torch's own conversion, so that its losses show too."""
    if _asks_for_sync_batchnorm(namespace, asked) and seat.world_size > 1:
        internals.use_sync_batchnorm(namespace, trainer)


def prepare_for_parity(
    namespace: ModuleType, trainer: Trainer, asked: Mapping[str, object], spec: ProcessSpec, record: ProcessRecord
) -> None:
    run = spec.run
    batches = run.validation_batches * (len(run.recorded) if run.split_validation else 1)
    trainer.limit_val_batches = batches if trainer.limit_val_batches and run.validate else 0
    record.job.asks_for_sync_batchnorm = _asks_for_sync_batchnorm(namespace, asked)
    if spec.has_group and (replaced := internals.name_of_a_sharding_strategy(asked.get("strategy"))):
        record.notes.append(f"The strategy {replaced} was run as plain DDP.")

    def prepare(model: LightningModule) -> None:
        record.job.batchnorms_with_own_forward = [n for n, layer in model.named_modules() if _has_own_forward(layer)]

    _before_setup(trainer, prepare)


def _has_own_forward(layer: nn.Module) -> bool:
    stock = (BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    return isinstance(layer, BatchNorm) and type(layer).forward not in stock


def drop_callbacks(trainer: Trainer, names: Sequence[str]) -> None:
    """Lightning's of these classes, and LightningCLI's that saves the config."""
    unwanted = tuple(cls for name in names for cls in classes(f"callbacks.{name}"))

    class Dropping(Callback):
        def setup(self, *_: object, **__: object) -> None:  # again, with those from configure_callbacks
            callbacks = internals.callbacks_of(trainer)
            callbacks[:] = [
                callback
                for callback in callbacks
                if not isinstance(callback, unwanted)
                and not any(base.__name__ == "SaveConfigCallback" for base in type(callback).__mro__)
            ]

    Dropping().setup()
    internals.callbacks_of(trainer).insert(0, Dropping())
