"""The events that no callback hook gives, each with the place in Lightning's loops that it comes from."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import Event, OnRequest
from lightning_ddp_guard.frameworks.trainer import legacy, logs
from lightning_ddp_guard.frameworks.trainer.controls import TrainerLogEditor
from lightning_ddp_guard.frameworks.trainer.logs import LoggedKey, evaluation_loop
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes, namespace_of
from lightning_ddp_guard.taps import attributes
from lightning_ddp_guard.taps.patches import Call, private
from lightning_ddp_guard.taps.tap import Taps

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric


class EventSources:
    def __init__(self, trainer: Trainer, editor: TrainerLogEditor, publish: Callable[[Event], None]) -> None:
        self._trainer, self._editor, self._publish = trainer, editor, publish
        self._legacy = legacy.applies(trainer)
        self.by_kind: dict[type[OnRequest], Callable[[Taps], None]] = {
            events.LoadersAreBuilt: self._loaders_are_built,
            events.LoaderPrepared: self._loader_prepared,
            events.TrainingLoadersReady: self._training_loaders_ready,
            events.BatchIsAwaited: self._batch_is_awaited,
            events.BatchDelivered: self._batch_delivered,
            events.TrainingStep: self._training_step,
            events.StopRequested: self._stop_requested,
            events.EvaluationLoadersReady: self._evaluation_loaders_ready,
            events.EvaluationBatchDelivered: self._evaluation_batch_delivered,
            events.GatherCalled: self._gather_called,
            events.EvaluationBatchesEnded: self._evaluation_batches_ended,
            events.ValueLogged: self._value_logged,
            events.EpochValueIsRead: self._epoch_value_is_read,
            events.FinalRead: self._final_read,
            events.MonitorReads: self._monitor_reads,
        }

    def _bracket(self, kind: Callable[[bool], Event], call: Call, /, *args: object, **kwargs: object) -> None:
        self._publish(kind(False))
        try:
            call(*args, **kwargs)
        finally:
            self._publish(kind(True))

    def _loaders_are_built(self, taps: Taps) -> None:
        trainer = self._trainer
        places: list[tuple[object, str]] = [(trainer, "reset_train_dataloader"), (trainer, "reset_val_dataloader")]
        if not self._legacy:
            places = [(trainer.fit_loop, "setup_data"), (evaluation_loop(trainer), "setup_data")]
        for owner, name in places:
            taps.around(owner, name, partial(self._bracket, events.LoadersAreBuilt))

    def _loader_prepared(self, taps: Taps) -> None:
        def prepare(call: Call, loader: object, *args: object, **kwargs: object) -> None:
            given = legacy.uncycled(loader)
            prepared = legacy.uncycled(call(loader, *args, **kwargs))
            self._publish(events.LoaderPrepared(given, prepared, kwargs.get("mode") == "train"))

        taps.around(private(self._trainer, "_data_connector"), "_prepare_dataloader", prepare)

    def _training_loaders_ready(self, taps: Taps) -> None:
        """`estimated_stepping_batches` may make them early."""

        def set_up(call: Call) -> None:
            before = self._trainer.fit_loop._combined_loader
            call()
            if self._trainer.fit_loop._combined_loader is not before:
                ready()

        def ready(*_: object, **__: object) -> None:
            self._publish(events.TrainingLoadersReady())

        if self._legacy:
            taps.after(self._trainer, "reset_train_dataloader", ready)
        else:
            private(self._trainer, "fit_loop._combined_loader")
            taps.around(self._trainer.fit_loop, "setup_data", set_up)

    def _batch_is_awaited(self, taps: Taps) -> None:
        ours = private(self._trainer, "fit_loop._data_fetcher")

        def fetches(call: Call, fetcher: object) -> None:
            if fetcher is ours:
                self._bracket(events.BatchIsAwaited, call, fetcher)

        taps.around(type(ours), "__next__", fetches)

    def _batch_delivered(self, taps: Taps) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        private(module, "_current_fx_name")

        def moves(batch: object, *_: object, **__: object) -> None:
            if module._current_fx_name == "batch_to_device" and trainer.training:  # users' hooks move batches too
                self._publish(events.BatchDelivered(batch))

        taps.before(trainer.strategy, "batch_to_device", moves)

    def _evaluation_batch_delivered(self, taps: Taps) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        private(module, "_current_fx_name")

        def moves(batch: object, *_: object, dataloader_idx: int | None = 0, **__: object) -> None:
            if module._current_fx_name == "batch_to_device" and not trainer.training:
                self._publish(events.EvaluationBatchDelivered(batch, dataloader_idx or 0))

        taps.before(trainer.strategy, "batch_to_device", moves)

    def _gather_called(self, taps: Taps) -> None:
        def gathers(module: object, data: object = None, *_: object, **__: object) -> None:
            if module is self._trainer.lightning_module:
                self._publish(events.GatherCalled(data))

        taps.before(namespace_of(self._trainer).LightningModule, "all_gather", gathers, in_compiled_code=False)

    def _training_step(self, taps: Taps) -> None:
        taps.around(self._trainer.strategy, "training_step", partial(self._bracket, events.TrainingStep))

    def _stop_requested(self, taps: Taps) -> None:
        def written(trainer: object, value: object) -> None:
            if trainer is self._trainer and value is not False and vars(trainer).get("should_stop") is False:
                self._publish(events.StopRequested())

        attributes.tap_writes(taps, type(self._trainer), "should_stop", written)

    def _evaluation_loaders_ready(self, taps: Taps) -> None:
        taps.before(evaluation_loop(self._trainer), "reset", lambda: self._publish(events.EvaluationLoadersReady()))

    def _evaluation_batches_ended(self, taps: Taps) -> None:
        def finish(call: Call) -> object:
            taps.contain(self._publish)(events.EvaluationBatchesEnded())
            self._editor.read_postponed_loaders()
            return call()

        if self._legacy:
            raise Unavailable("Lightning 1.9 reduces each evaluation loader's values as soon as it ends")
        taps.instead(evaluation_loop(self._trainer), "on_run_end", finish)

    def _value_logged(self, taps: Taps) -> None:
        def logged(results: "_ResultCollection", key: str, *_: object, **__: object) -> None:
            if not isinstance(results[key], dict):
                self._publish(events.ValueLogged(LoggedKey(results[key])))

        for results in logs.all_collections(self._trainer):
            taps.before(results, "update_metrics", partial(logged, results))

    def _epoch_value_is_read(self, taps: Taps) -> None:
        def reads(results: "_ResultCollection", entry: "_ResultMetric", on_step: bool) -> None:
            if not on_step and entry._computed is None and entry.meta.on_epoch:
                self._publish(events.EpochValueIsRead(LoggedKey(entry), partial(logs.unreduced_names, results)))

        for results in logs.all_collections(self._trainer):
            taps.before(results, "_get_cache", partial(reads, results))

    def _final_read(self, taps: Taps) -> None:
        publish = taps.contain(self._publish)

        def read(call: Call) -> object:
            publish(events.FinalRead(done=False))
            values, edits = call(), self._editor.edits
            publish(events.FinalRead(done=True))
            return values if edits == self._editor.edits else call()

        connector = private(self._trainer, "_logger_connector")
        taps.instead(connector, "on_epoch_end", read)
        taps.instead(
            connector, "update_eval_epoch_metrics", lambda c: c() if self._trainer.sanity_checking else read(c)
        )

    def _monitor_reads(self, taps: Taps) -> None:
        trainer, publish = self._trainer, taps.contain(self._publish)

        def reads(call: Call, /, *args: object, **kwargs: object) -> object:
            if not trainer.sanity_checking:
                trainer.callback_metrics  # noqa: B018  (the reduction that the monitor would start)
                publish(events.MonitorReads())
            return call(*args, **kwargs)

        if trainer.state.fn != "fit":
            return
        taps.instead(private(trainer, "fit_loop.epoch_loop"), "_get_monitor_value", reads)
        for callback in private(trainer, "callbacks"):
            if isinstance(callback, classes("callbacks.EarlyStopping")):
                taps.instead(callback, "_run_early_stopping_check", reads)
            elif isinstance(callback, classes("callbacks.ModelCheckpoint")) and private(callback, "monitor"):
                taps.instead(callback, "_monitor_candidates", reads)
