"""Places in Lightning's loops that no callback hook reaches, and state that it keeps private."""

import math
import signal
import traceback
import uuid
from collections.abc import Callable
from typing import Any

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lightning_ddp_guard.compat import legacy
from lightning_ddp_guard.compat.namespaces import classes
from lightning_ddp_guard.compat.patches import Patches, private

Act = Callable[[], object]


def call_before(patches: Patches, owner: Any, name: str, act: Act) -> None:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        act()
        return original(*args, **kwargs)

    patches.wrap(owner, name, wrapper)


def call_after(patches: Patches, owner: Any, name: str, act: Act) -> None:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        act()
        return result

    patches.wrap(owner, name, wrapper)


def around_stage(trainer: Any, patches: Patches, wrapper: Callable[..., Any]) -> None:
    patches.wrap(trainer, "_run_stage", wrapper)


def before_epoch_data(trainer: Any, patches: Patches, act: Act) -> None:
    """After every `on_train_epoch_start`, also on a resume that skips them; before the epoch's iterator."""
    call_before(patches, private(trainer, "fit_loop.epoch_loop"), "on_run_start", act)


def after_batch_hooks(trainer: Any, patches: Patches, act: Act) -> None:
    """After the module's own batch-end hook, which runs later than any callback's."""
    call_after(patches, private(trainer, "_logger_connector"), "on_batch_end", act)


def after_epoch_hooks(trainer: Any, patches: Patches, act: Act) -> None:
    """After all epoch-end hooks of training or evaluation, and after their metrics are reduced."""
    call_after(patches, private(trainer, "_logger_connector"), "on_epoch_end", act)


def before_checkpoints(trainer: Any, patches: Patches, act: Act) -> None:
    """Before `ModelCheckpoint` changes its books, so that raising leaves them true."""
    for callback in trainer.callbacks:
        if isinstance(callback, classes("callbacks.ModelCheckpoint")):
            call_before(patches, callback, "_save_topk_checkpoint", act)
            if callback.save_last:
                call_before(patches, callback, "_save_last_checkpoint", act)


def exception_savers(trainer: Any) -> list[Any]:
    """The callbacks that write a checkpoint in `on_exception`."""
    always = classes("callbacks.OnExceptionCheckpoint")
    return [c for c in trainer.callbacks if isinstance(c, always) or getattr(c, "save_on_exception", False)]


def insert_first(trainer: Any, callback: Any) -> None:
    """Ahead of the progress bar, which reduces metrics on rank 0 alone; behind the tuners, as Lightning wants."""
    tuners = classes("callbacks.BatchSizeFinder") + classes("callbacks.LearningRateFinder")
    ahead = [c for c in trainer.callbacks if isinstance(c, tuners)]
    trainer.callbacks = [*ahead, callback, *(c for c in trainer.callbacks if not isinstance(c, tuners))]


def is_tuner_exit(error: BaseException) -> bool:
    return type(error).__name__ == "_TunerExitException"


def runs_in_child(trainer: Any) -> bool:
    """Whether the ranks were spawned or forked, so that `on_exception` runs in the parent alone."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def trainer_mark(trainer: Any) -> str:
    """The same in every stage of one Trainer: its `state` is what comes back from spawned or forked ranks."""
    return str(vars(trainer.state).setdefault("ddp_guard_mark", uuid.uuid4().hex[:12]))


def is_child_failure(error: BaseException) -> bool:
    return isinstance(error, ProcessRaisedException | ProcessExitedException)


def kill_launched_ranks(trainer: Any) -> None:
    launcher = trainer.strategy.launcher
    if not runs_in_child(trainer) and getattr(launcher, "procs", None):
        launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))


def received_sigterm(trainer: Any) -> bool:
    return bool(getattr(trainer, "received_sigterm", False))


def in_signal_handler() -> bool:
    """Whether this is SLURM's requeue save, or a handler like it, which finds each rank somewhere else."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [part for handler in handlers for part in getattr(handler, "signal_handlers", [handler])]
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(None))


def log_folder(trainer: Any) -> str:
    """`trainer.log_dir` without its broadcast. Only rank 0's answer is right."""
    logger = trainer.loggers[0] if trainer.loggers else None
    versioned = isinstance(logger, classes("loggers.TensorBoardLogger") + classes("loggers.CSVLogger"))
    return str(getattr(logger, "log_dir" if versioned else "save_dir", None) or trainer.default_root_dir)


def batches_until_step(trainer: Any, batch_index: int) -> int:
    """How many batches follow this one before the optimizer steps."""
    window = trainer.accumulate_grad_batches
    if window == 1 or trainer.is_last_batch:
        return 0
    return int(min(window - 1 - batch_index % window, trainer.num_training_batches - 1 - batch_index))


def steps_an_epoch(trainer: Any) -> float:
    batches = trainer.num_training_batches
    return math.ceil(batches / trainer.accumulate_grad_batches) if math.isfinite(batches) else math.inf


def is_last_epoch(trainer: Any) -> bool:
    by_epochs = trainer.max_epochs not in (None, -1) and trainer.current_epoch + 1 >= trainer.max_epochs
    return bool(trainer.should_stop or by_epochs or 0 <= trainer.max_steps <= trainer.global_step)


def loss_scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def end_epoch_after_this_batch(trainer: Any) -> None:
    private(trainer, "fit_loop.epoch_loop.batch_progress").is_last_batch = True
    private(trainer, "fit_loop._data_fetcher").done = True


def drain_epoch(trainer: Any, limit: int) -> int:
    """Count the batches that the epoch's stream still holds, up to `limit`."""
    fetcher, left = private(trainer, "fit_loop._data_fetcher"), 0
    with Patches() as briefly:
        if legacy.applies(trainer):  # whose fetcher would run the transfer hooks
            briefly.set(fetcher, "store_on_device", False)
        while left < limit and not fetcher.done:
            next(fetcher)
            left += 1
    return left


def shorten_epoch(trainer: Any, batches: int) -> None:
    """As if the loaders had this many batches."""
    if legacy.applies(trainer):
        trainer.num_training_batches = batches
    else:
        loop = trainer.fit_loop
        loaders = private(loop, "_combined_loader")
        loaders.limits = [min(limit, batches) for limit in loaders.limits]
        private(loop, "_data_fetcher").length = loop.max_batches = batches
        private(loaders, "_iterator").limits = loaders.limits
    if isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))


def after_training_data_setup(trainer: Any, patches: Patches, act: Act) -> None:
    """Each time that the training loaders are made, which `estimated_stepping_batches` may do early."""
    if legacy.applies(trainer):
        call_after(patches, trainer, "reset_train_dataloader", act)
        return

    def wrapper(original: Callable[[], None]) -> None:
        before = trainer.fit_loop._combined_loader
        original()
        if trainer.fit_loop._combined_loader is not before:
            act()

    private(trainer, "fit_loop._combined_loader")
    patches.wrap(trainer.fit_loop, "setup_data", wrapper)


def planned_steps(trainer: Any) -> float:
    """`estimated_stepping_batches`, without loading any data. Infinite where it is not known."""
    epochs = math.inf if trainer.max_epochs in (None, -1) else max(trainer.max_epochs, 1)
    return float(min(steps_an_epoch(trainer) * epochs, trainer.max_steps if trainer.max_steps >= 0 else math.inf))
