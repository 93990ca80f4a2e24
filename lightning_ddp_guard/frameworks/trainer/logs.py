"""What `self.log` keeps. Nothing here reduces a value."""

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from torch import Tensor
from torchmetrics import Metric

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.logs import KeyTemplate, Monitor
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes, namespace_of
from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.patches import private
from lightning_ddp_guard.taps.tap import Taps

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric

_lines: WeakKeyDictionary[Trainer, dict[str, Line | None]] = WeakKeyDictionary()  # keys outlast a stage


def unreduced(value: Tensor, *_: object, **__: object) -> Tensor:
    """In place of the function with which a key is synced."""
    return value


class LoggedKey:
    def __init__(self, entry: "_ResultMetric") -> None:
        if isinstance(entry, dict):
            raise Unavailable("a dict is logged under one key, which only Lightning 1.9 allows")
        self.entry = entry
        meta = private(entry, "meta")
        self._sync = private(meta, "sync")
        index = meta.dataloader_idx if meta.add_dataloader_idx else None
        suffix = "" if index is None else f"/dataloader_idx_{index}"
        self.name: str = meta.name + suffix
        self.epoch_name: str = meta.forked_name(False) + suffix
        self.step_name: str = meta.forked_name(True) + suffix
        self.hook: str = meta.fx.partition(".")[0]
        self.key = f"{self.hook}.{self.name}"
        self.on_step: bool = meta.on_step
        self.on_epoch: bool = meta.on_epoch
        self.reduction: str = meta.reduce_fx.__name__
        self.rank_zero_only: bool = self._sync.rank_zero_only
        self.own_group = self._sync.group is not None
        self.metric: Metric | None = None if entry.is_tensor else getattr(entry, "value", None)
        self.is_object: bool = not entry.is_tensor

    @property
    def synced(self) -> bool:
        if self.metric is not None:  # sync_dist means nothing for these
            return bool(getattr(self.metric, "_to_sync", True))
        return bool(self._sync.should and not self.rank_zero_only)

    @property
    def awaits_reduction(self) -> bool:
        if not (self.on_epoch and self.synced and self.epoch_value is None) or self.own_group:
            return False
        if self.metric is None:
            return self._sync.fn is not unreduced
        return self.metric._computed is None and self.metric.process_group is None

    @property
    def epoch_value(self) -> Tensor | None:
        return self.entry._computed

    def local_sums(self) -> tuple[float, float]:
        return float(private(self.entry, "value")), float(getattr(self.entry, "cumulated_batch_size", 1))

    def template(self) -> KeyTemplate:
        meta = self.entry.meta
        names = ("name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "dataloader_idx")
        return {name: getattr(meta, name) for name in (*names, "metric_attribute")} | {
            "fx": self.hook,
            "reduce_fx": self.reduction,
            "sync_dist": bool(self._sync.should),
        }


def evaluation_loop(trainer: Trainer) -> object:
    if trainer.state.fn == "fit":
        return private(trainer, "fit_loop.epoch_loop.val_loop")
    return private(trainer, f"{private(trainer, 'state.fn.value')}_loop")


def collection(trainer: Trainer) -> "_ResultCollection":
    return private(trainer, "_results")


def all_collections(trainer: Trainer) -> list["_ResultCollection"]:
    if trainer.state.fn != "fit":
        return [] if trainer.predicting else [collection(trainer)]
    loop = private(trainer, "fit_loop.epoch_loop")
    return [private(loop, "_results"), private(loop, "val_loop._results")]


def unreduced_names(results: "_ResultCollection") -> list[str]:
    """Of the current loader."""
    keys = (LoggedKey(entry) for _, entry in results.valid_items())
    return [key.name for key in keys if key.awaits_reduction]


def remember_lines(trainer: Trainer, taps: Taps) -> None:
    """Lightning makes an entry when a key is first logged, so later calls cost nothing."""
    lines = _lines.setdefault(trainer, {})

    def made(entry: "_ResultMetric", *_: object, **__: object) -> None:
        key = LoggedKey(entry)
        lines.update(dict.fromkeys((key.key, key.name, key.epoch_name, key.step_name), stack.calling_line()))

    results = importlib.import_module(f"{namespace_of(trainer).__name__}.trainer.connectors.logger_connector.result")
    taps.after(private(results, "_ResultMetric"), "__init__", made)


class TrainerLogs:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def keys(self) -> Sequence[LoggedKey]:
        entries = collection(self._trainer).values()
        return [LoggedKey(entry) for entry in entries if not getattr(entry, "has_reset", False)]

    def line_of(self, name: str) -> Line | None:
        return _lines.get(self._trainer, {}).get(name)

    def monitors(self) -> Sequence[Monitor]:
        trainer = self._trainer
        if trainer.state.fn != "fit":
            return []
        found = [
            Monitor("plateau", config.monitor, config.interval == "step")
            for config in trainer.lr_scheduler_configs
            if config.reduce_on_plateau and config.monitor and trainer.lightning_module.automatic_optimization
        ]
        for callback in private(trainer, "callbacks"):
            if isinstance(callback, classes("callbacks.EarlyStopping")):
                found.append(Monitor("early stop", private(callback, "monitor")))
            elif isinstance(callback, classes("callbacks.ModelCheckpoint")) and (name := private(callback, "monitor")):
                # Keeping all checkpoints, or none, takes no decision.
                found += [Monitor("checkpoint", name)] if private(callback, "save_top_k") > 0 else []
        return found

    def shown(self) -> Mapping[str, Tensor]:
        """`trainer.callback_metrics`, without the reductions that reading it starts."""
        return private(self._trainer, "_logger_connector._callback_metrics")
