"""The private names of Lightning that the runs of a check need."""

import copy
import inspect
from collections.abc import Callable
from types import ModuleType

from lightning_ddp_guard.frameworks.trainer.namespaces import NAMESPACES, Callback, Trainer, classes, namespace_of

_NOT_REPLICATED = ("deepspeed", "fsdp", "sharded", "xla", "colossal", "bagua", "horovod")


def set_rank_of_process(rank: int) -> None:
    """Lightning reads the rank at import, which for a fork was in its parent."""
    for namespace in NAMESPACES:
        namespace.utilities.rank_zero_only.rank = rank


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The Trainer's own list, which its class does not declare."""
    return vars(trainer)["callbacks"]


def after_each_epoch(trainer: Trainer, act: Callable[[], None]) -> None:
    """Where a `ModelCheckpoint` saves: after the hooks of the module and of other callbacks."""
    kind = type(
        "AfterEachEpoch", (namespace_of(trainer).callbacks.Checkpoint,), {"on_train_epoch_end": lambda *_: act()}
    )
    callbacks_of(trainer).append(kind())


def is_moving_a_batch(trainer: Trainer) -> bool:
    """Users' hooks move batches too."""
    return trainer.lightning_module._current_fx_name == "batch_to_device"


def to_load_everything(trainer: Trainer) -> dict[str, object]:
    """The arguments of `fit` for a checkpoint that is trusted."""
    return {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}


def single_device_strategy(namespace: ModuleType) -> str | None:
    return None if namespace.__version__.startswith("1.") else "auto"


def precision_plugins_of(strategy: object) -> list[object]:
    """The one that was passed to the script's strategy, if any."""
    return [plugin] if (plugin := getattr(strategy, "_precision_plugin", None)) is not None else []


def name_of_a_sharding_strategy(asked: object) -> str:
    """Empty for any other."""
    names = [asked] if isinstance(asked, str) else [cls.__name__ for cls in type(asked).__mro__]
    return names[0] if any(word in name.lower() for name in names for word in _NOT_REPLICATED) else ""


def use_sync_batchnorm(namespace: ModuleType, trainer: Trainer) -> None:
    """Whatever the accelerator."""
    plugins = namespace.plugins
    vars(trainer.strategy)["_layer_sync"] = (
        getattr(plugins, "TorchSyncBatchNorm", None) or plugins.NativeSyncBatchNorm
    )()


def ddp_strategy_like(namespace: ModuleType, asked: object, backend: str) -> object:
    """The script's DDP strategy, or else a plain one, for ranks that are already running."""
    ddp, name = namespace.strategies.DDPStrategy, asked if isinstance(asked, str) else ""
    if name_of_a_sharding_strategy(asked):
        return ddp(process_group_backend=backend)
    if isinstance(asked, ddp):
        strategy = copy.copy(asked)
        strategy._process_group_backend, strategy._start_method = backend, "popen"
        strategy._accelerator = strategy.parallel_devices = strategy.cluster_environment = None
        return strategy
    options = dict(getattr(asked, "_ddp_kwargs", {}))
    if "find_unused_parameters" in name:
        options["find_unused_parameters"] = name.endswith("true")
    return ddp(process_group_backend=backend, **options)


def silent_logger(namespace: ModuleType, folder: str) -> object:
    """A logger that accepts any call, so that `self.logger.experiment.add_image(...)` still runs."""

    class SilentLogger(namespace.loggers.logger.DummyLogger):  # type: ignore[name-defined]
        save_dir = log_dir = root_dir = folder

    return SilentLogger()


def is_mixed_precision(plugin: object) -> bool:
    return isinstance(plugin, classes("plugins.MixedPrecision") + classes("plugins.MixedPrecisionPlugin"))


def use_plain_precision_plugin(namespace: ModuleType, trainer: Trainer) -> None:
    """Before Lightning 2.2 the class has a longer name."""
    plain = getattr(namespace.plugins, "Precision", None) or namespace.plugins.PrecisionPlugin
    trainer.strategy.precision_plugin = plain()
