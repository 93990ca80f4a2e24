"""Turns Lightning's hooks into calls of the engine's `Loop`.

The guard hears each hook just before the callbacks do, and is none of them, so theirs is the list that the user gave.
"""

import importlib
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.engine.loop import STATE_FORMAT, Loop
from lightning_ddp_guard.frameworks.trainer import legacy
from lightning_ddp_guard.frameworks.trainer.job import TrainerJob
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes, namespace_of
from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.patches import Call, private
from lightning_ddp_guard.taps.tap import Taps

STATE_KEY = "ddp_guard"
Checkpoint = dict[str, object]
_TUNERS = {"callbacks.LearningRateFinder": "lr_find", "callbacks.BatchSizeFinder": "scale_batch_size"}


def _callers(trainer: Trainer) -> ModuleType:
    return importlib.import_module(f"{namespace_of(trainer).__name__}.trainer.call")


def _before_callbacks(trainer: Trainer, taps: Taps, caller: str, act: Callable[..., None]) -> None:
    """`caller` is one of the functions through which Lightning calls all callbacks."""

    def if_ours(call: Call, theirs: Trainer, /, *args: object, **kwargs: object) -> object:
        if theirs is trainer:
            tap(*args, **kwargs)
        return call(theirs, *args, **kwargs)

    if legacy.applies(trainer):
        taps.before(trainer, caller, act)
    else:
        tap = taps.add(act)
        taps.instead(_callers(trainer), caller, if_ours)


class Hooks:
    """Where Lightning lacks a place that is used here, the nearest hook stands in for it."""

    def __init__(
        self, trainer: Trainer, job: TrainerJob, loop: Loop, taps: Taps, end: Callable[[BaseException | None], None]
    ) -> None:
        self._trainer, self._job, self._loop, self._taps = trainer, job, loop, taps
        self._endings: dict[str, Callable[..., None]] = {
            "teardown": taps.add(lambda *_: end(None)),
            "on_exception": taps.add(end),
        }
        self._after_batch = taps.nested()
        self._tuning = self._data_seen = False
        self.first_step = 0
        self._has_epoch_start = self._has_epoch_end = False
        acts: dict[str, Callable[..., None]] = {
            "on_train_start": self._on_train_start,
            "on_train_epoch_start": self._on_train_epoch_start,
            "on_train_batch_start": loop.batch_starts,
            "on_before_backward": loop.backward_starts,
            "on_after_backward": loop.backward_ends,
            "on_before_optimizer_step": loop.optimizer_steps,
            "on_train_batch_end": self._on_train_batch_end,
            "on_train_epoch_end": self._on_train_epoch_end,
            "on_train_end": self._on_train_end,
            "on_fit_end": lambda: loop.move("the end of fit"),
            "on_validation_start": loop.evaluation_starts,
            "on_validation_batch_start": lambda _, index, *__: loop.evaluation_batch_starts("validation_step", index),
            "on_validation_batch_end": self._on_evaluation_batch_end,
            "on_validation_epoch_end": self._on_evaluation_epoch_end,
            "on_test_start": loop.evaluation_starts,
            "on_test_batch_start": lambda _, index, *__: loop.evaluation_batch_starts("test_step", index),
            "on_test_batch_end": self._on_evaluation_batch_end,
            "on_test_epoch_end": self._on_evaluation_epoch_end,
            "on_predict_start": loop.prediction_starts,
            "on_predict_batch_start": lambda _, index, *__: loop.evaluation_batch_starts("predict_step", index),
            "on_predict_batch_end": self._on_evaluation_batch_end,
            "on_predict_epoch_end": lambda *_: loop.evaluation_hooks_start(),
        }
        self._by_name = {name: taps.add(act) for name, act in acts.items()}
        if legacy.applies(trainer):
            taps.instead(trainer, "_call_callback_hooks", self._hear_in_a_method)
        else:
            taps.instead(_callers(trainer), "_call_callback_hooks", self._hear)
        _before_callbacks(trainer, taps, "_call_callbacks_on_save_checkpoint", self._on_save_checkpoint)
        _before_callbacks(trainer, taps, "_call_callbacks_on_load_checkpoint", self._on_load_checkpoint)

    def _hear(self, call: Call, trainer: Trainer, hook: str, /, *args: object, **kwargs: object) -> object:
        if trainer is self._trainer:
            # Checkpoints and early stops get `on_train_epoch_end` in a second call.
            if (tap := self._by_name.get(hook)) and not self._tuning and not kwargs.get("monitoring_callbacks"):
                tap(*args)
            elif hook in self._endings:  # while tuning too
                self._endings[hook](*args)
        return call(trainer, hook, *args, **kwargs)

    def _hear_in_a_method(self, call: Call, hook: str, /, *args: object, **kwargs: object) -> object:
        return self._hear(lambda *_, **__: call(hook, *args, **kwargs), self._trainer, hook, *args, **kwargs)

    def attach_to_loops(self) -> None:
        """After the checks have attached, so that an audit lies outside what they hear."""
        trainer, taps = self._trainer, self._taps
        with suppress(Unavailable):  # also on a resume that skips the hooks, and before the epoch's iterator
            taps.before(private(trainer, "fit_loop.epoch_loop"), "on_run_start", self._epoch_starts)
            self._has_epoch_start = True
        with suppress(Unavailable):
            taps.after(private(trainer, "_logger_connector"), "on_epoch_end", self._epoch_ended)
            self._has_epoch_end = True
        with suppress(Unavailable):  # a collective on every batch
            taps.defer(
                stack.take_as_called_from_here(
                    private(trainer, "fit_loop.epoch_loop._broadcast_sigterm_tensor.__code__")
                )
            )
        if self._job.stage == "predict":  # after the module's own last hook
            with suppress(Unavailable):
                taps.after(trainer.strategy, "on_predict_end", self._loop.prediction_ended)
        for callback in self._job.helpers:
            with suppress(Unavailable):
                self._attach_to(callback)

    def _attach_to(self, callback: object) -> None:
        for kind, search in _TUNERS.items():
            if isinstance(callback, classes(kind)):
                self._taps.around(callback, search, self._tune)
        if isinstance(callback, classes("callbacks.ModelCheckpoint")):
            # Before it changes its books, so that raising leaves them true.
            self._taps.before(callback, "_save_topk_checkpoint", self._checkpoint_due)
            if private(callback, "save_last"):
                self._taps.before(callback, "_save_last_checkpoint", self._checkpoint_due)

    def _tune(self, search: Call, /, *args: object, **kwargs: object) -> None:
        """A tuner runs the loops with every callback taken out, and then restores the Trainer."""
        self._tuning = True
        try:
            search(*args, **kwargs)
        finally:
            self._tuning = False

    def _on_train_start(self) -> None:
        self.first_step = self._job.step
        self._loop.training_starts()

    def _on_train_epoch_start(self) -> None:
        self._loop.move("the start of the epoch", -1)
        if not self._has_epoch_start:
            self._epoch_starts()

    def _epoch_starts(self, *_: object, **__: object) -> None:
        if not self._tuning:
            new = not self._data_seen or bool(private(self._trainer, "reload_dataloaders_every_n_epochs"))
            self._data_seen = True
            self._loop.epoch_starts(new)

    def _on_train_batch_end(self, *_: object) -> None:
        self._loop.move("the end of the batch")
        if self._loop.progress.watching:
            try:  # the module's own hook runs later than any callback's
                self._after_batch.after(private(self._trainer, "_logger_connector"), "on_batch_end", self._batch_ended)
            except Unavailable:
                self._batch_ended()

    def _batch_ended(self) -> None:
        self._after_batch.remove()
        self._loop.batch_ended()

    def _on_train_epoch_end(self) -> None:
        self._loop.batches_ended(self._stop_in_the_epoch())
        if not self._has_epoch_end:
            self._epoch_ended()

    def _stop_in_the_epoch(self) -> str:
        batches = private(self._trainer, "fit_loop.epoch_loop.batch_progress.current")
        if batches.started < batches.ready and self._loop.progress.place == "training_step":
            return "-1"
        asked = self._trainer.should_stop and not self._loop.progress.training.end
        return "should_stop" if asked and self._job.trainer.stops else ""

    def _on_train_end(self) -> None:
        job, limits = self._job, self._job.limits
        at_its_limit = job.epoch == limits.max_epochs or job.step == limits.max_steps
        self._loop.training_ends(stopped=job.trainer.stops and not at_its_limit)

    def _on_evaluation_batch_end(self, outputs: object, *_: object) -> None:
        self._loop.evaluation_step_ends(outputs)

    def _on_evaluation_epoch_end(self) -> None:
        self._loop.evaluation_hooks_start()
        if not self._has_epoch_end:
            self._epoch_ended()

    def _epoch_ended(self) -> None:
        if not self._tuning:
            self._loop.epoch_ended() if self._trainer.training else self._loop.evaluation_ended()

    def _checkpoint_due(self, *_: object, **__: object) -> None:
        if not self._tuning and not stack.in_signal_handler():
            self._loop.checkpoint_due()

    def _on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._job.stage == "fit" and not self._tuning:
            if self._loop.has_run:
                self._checkpoint_due()
            checkpoint[STATE_KEY] = self._loop.state()

    def _on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._tuning:
            state = checkpoint.get(STATE_KEY)
            known = isinstance(state, dict) and state.get("format") == STATE_FORMAT
            self._job.resumed = state if known else {}  # type: ignore[assignment]
