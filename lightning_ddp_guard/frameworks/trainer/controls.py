"""What repairs may have the Trainer do."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import torch

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.job import Undo
from lightning_ddp_guard.core.logs import KeyTemplate
from lightning_ddp_guard.frameworks.trainer import legacy, logs
from lightning_ddp_guard.frameworks.trainer.logs import LoggedKey, TrainerLogs
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.taps.patches import Call, Patch, private, replace, replaced


class TrainerLogEditor:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._logs = trainer, TrainerLogs(trainer)
        self.edits = 0
        self.read_postponed_loaders: Callable[[], None] = lambda: None

    def _key(self, key: str) -> LoggedKey:
        self.edits += 1
        return next(item for item in self._logs.keys() if item.key == key)  # noqa: SIM118

    def set_epoch_value(self, key: str, value: float) -> None:
        entry = self._key(key).entry
        vars(entry)["_computed"] = torch.full_like(private(entry, "_computed"), value)

    def set_step_value(self, name: str, value: float) -> None:
        self.edits += 1
        shown = private(self._trainer, "_logger_connector._callback_metrics")
        shown[name] = torch.full_like(shown[name], value)
        for item in self._logs.keys():  # noqa: SIM118
            if name in (item.name, item.step_name) and item.entry._forward_cache is not None:
                item.entry._forward_cache = shown[name]

    def compute_over_ranks(self, key: str) -> None:
        item = self._key(key)
        assert item.metric is not None
        with replaced(item.metric, "_to_sync", True):
            item.metric._computed = None
            item.entry._computed = item.metric.compute()

    def add_empty_key(self, template: KeyTemplate) -> None:
        module, results, arguments = self._trainer.lightning_module, logs.collection(self._trainer), dict(template)
        neutral = {"min": torch.inf, "max": -torch.inf}.get(str(template["reduce_fx"]), 0.0)
        attribute = template["metric_attribute"]
        value = module.get_submodule(str(attribute)) if attribute else torch.tensor(neutral, device=module.device)
        with replaced(results, "dataloader_idx", arguments.pop("dataloader_idx")):
            private(results, "log")(arguments.pop("fx"), arguments.pop("name"), value, batch_size=0, **arguments)

    def allow_uneven_batches(self) -> Undo:
        results, loop = logs.collection(self._trainer), logs.evaluation_loop(self._trainer)
        store_outputs, count = private(loop, "_store_dataloader_outputs"), len(private(loop, "max_batches"))

        def log_unreduced(log: Call, /, *args: object, **kwargs: object) -> object:
            return log(*args, **kwargs | {"sync_dist_fn": logs.unreduced})

        def forget_keys() -> None:
            for key in [key for key, entry in results.items() if entry.meta.sync.fn is logs.unreduced]:
                del results[key]

        def read_all() -> None:
            for index in range(count):
                results.dataloader_idx = index if count > 1 else None
                store_outputs()

        results.clear()  # Lightning refuses a key that was logged before with another function
        undo = ExitStack()
        undo.callback(forget_keys)
        undo.callback(Patch.on(results, "log").add(log_unreduced))
        # A rank without batches would skip a loader's reduction.
        undo.callback(replace(loop, "_store_dataloader_outputs", nullcontext))
        undo.callback(replace(self, "read_postponed_loaders", read_all))
        return undo.close


class TrainerControls:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.logs = TrainerLogEditor(trainer)

    def shorten_epoch(self, batches: int) -> None:
        trainer = self._trainer
        if legacy.applies(trainer):
            vars(trainer)["num_training_batches"] = batches
        else:
            loop = trainer.fit_loop
            loaders = private(loop, "_combined_loader")
            loaders.limits = [min(limit, batches) for limit in loaders.limits]
            private(loop, "_data_fetcher").length = loop.max_batches = batches
            private(loaders, "_iterator").limits = loaders.limits
        if isinstance(interval := private(trainer, "val_check_interval"), float):
            trainer.val_check_batch = max(1, int(batches * interval))

    def drain_epoch(self, limit: int) -> int:
        fetcher, left = private(self._trainer, "fit_loop._data_fetcher"), 0
        # Lightning 1.9's fetcher would run the transfer hooks.
        with replaced(fetcher, "store_on_device", False) if legacy.applies(self._trainer) else nullcontext():
            while left < limit and not fetcher.done:
                next(fetcher)
                left += 1
        return left

    def end_epoch_after_this_batch(self) -> None:
        private(self._trainer, "fit_loop.epoch_loop.batch_progress").is_last_batch = True
        private(self._trainer, "fit_loop._data_fetcher").done = True

    def restart_training_iterator(self) -> None:
        if not legacy.applies(self._trainer):  # which makes no iterator ahead of the epoch
            iter(private(self._trainer, "fit_loop._data_fetcher"))

    def peek_training_batch(self) -> object:
        if legacy.applies(self._trainer):
            raise Unavailable("Lightning 1.9 makes no iterator ahead of the epoch")
        fetcher = private(self._trainer, "fit_loop._data_fetcher")
        ahead = private(fetcher, "batches") or list(itertools.islice(fetcher.iterator, 1))
        if not fetcher.batches:
            fetcher.iterator = itertools.chain(ahead, fetcher.iterator)
        if not ahead:
            raise Unavailable("the stream is empty")
        return ahead[0][0]

    def skip_training_batches(self, count: int) -> None:
        fetcher = private(self._trainer, "fit_loop._data_fetcher")
        skipped = self.drain_epoch(count)
        fetcher.fetched -= skipped  # the loop adds them itself

    def cancel_batchnorm_conversion(self) -> Undo:
        return replace(self._trainer.strategy, "_layer_sync", None)
