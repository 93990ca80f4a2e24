"""What `self.log` keeps. Nothing here reduces a value unless its name says so."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ddp_guard.compat.loops import call_before
from lightning_ddp_guard.compat.namespaces import classes
from lightning_ddp_guard.compat.patches import Patches, Unavailable, private

# Wraps a function so that its errors end the check, and not the job.
Shield = Callable[[Callable[..., Any]], Callable[..., Any]]


class Logged:
    """One logged key."""

    def __init__(self, entry: Any) -> None:
        if isinstance(entry, dict):
            raise Unavailable("a dict is logged under one key, which only Lightning 1.9 allows")
        self._entry = entry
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
        self.attribute: str | None = meta.metric_attribute

    @property
    def synced(self) -> bool:
        if self.metric is not None:  # sync_dist means nothing for these
            return bool(getattr(self.metric, "_to_sync", True))
        return bool(self._sync.should and not self.rank_zero_only)

    @property
    def awaits_reduction(self) -> bool:
        """Whether reading its epoch value would run collectives in the default group."""
        if not (self.on_epoch and self.synced and self.epoch_value is None) or self.own_group:
            return False
        if self.metric is None and self._sync.fn is _unreduced:
            return False
        return self.metric is None or (self.metric._computed is None and self.metric.process_group is None)

    @property
    def epoch_value(self) -> Any:
        return self._entry._computed

    @epoch_value.setter
    def epoch_value(self, value: Tensor) -> None:
        self._entry._computed = value

    @property
    def step_value(self) -> Any:
        return self._entry._forward_cache

    def local_sums(self) -> tuple[float, float]:
        """This rank's running value and, for a mean, its weight. Lightning's reduction overwrites the weight."""
        return float(self._entry.value), float(getattr(self._entry, "cumulated_batch_size", 1))

    def meta(self) -> dict[str, Any]:
        meta = self._entry.meta
        names = ("name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "dataloader_idx")
        return {name: getattr(meta, name) for name in names} | {
            "fx": self.hook,
            "reduce_fx": self.reduction,
            "sync_dist": bool(self._sync.should),
            "metric_attribute": self.attribute,
        }


def collection(trainer: Any) -> Any:
    return private(trainer, "_results")


def all_collections(trainer: Any) -> list[Any]:
    if trainer.state.fn != "fit":
        return [] if trainer.predicting else [collection(trainer)]
    loop = private(trainer, "fit_loop.epoch_loop")
    return [private(loop, "_results"), private(loop, "val_loop._results")]


def logged(results: Any, current_loader_only: bool = False) -> list[Logged]:
    entries = (e for _, e in results.valid_items()) if current_loader_only else results.values()
    return [Logged(entry) for entry in entries if not getattr(entry, "has_reset", False)]


def before_epoch_read(results: Any, patches: Patches, shield: Shield, act: Callable[[Logged], None]) -> None:
    """Each time that a key's epoch value is about to be worked out."""

    def wrapper(original: Callable[..., Any], entry: Any, on_step: bool) -> Any:
        if not on_step:
            read(entry)
        return original(entry, on_step)

    @shield
    def read(entry: Any) -> None:
        if entry._computed is None and entry.meta.on_epoch:
            act(Logged(entry))

    patches.wrap(results, "_get_cache", wrapper)


def on_each_log(results: Any, patches: Patches, shield: Shield, note: Callable[[Logged], None]) -> None:
    def wrapper(original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
        read(key)
        return original(key, *args, **kwargs)

    read = shield(lambda key: note(Logged(results[key])))
    patches.wrap(results, "update_metrics", wrapper)


def around_final_reads(trainer: Any, patches: Patches, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """Where every rank reads its epoch values: after each evaluation loader, and after the epoch-end hooks."""
    connector = private(trainer, "_logger_connector")

    def after_loader(original: Callable[[], Any]) -> Any:
        return original() if trainer.sanity_checking else wrapper(original)

    patches.wrap(connector, "on_epoch_end", wrapper)
    patches.wrap(connector, "update_eval_epoch_metrics", after_loader)


def monitor_values(trainer: Any) -> dict[str, Any]:
    """`trainer.callback_metrics` as last read, without the reductions that reading it starts."""
    return private(trainer, "_logger_connector._callback_metrics")


@dataclass(frozen=True)
class Monitor:
    kind: str  # "checkpoint", "early stop" or "plateau"
    name: str
    each_step: bool = False


def monitors(trainer: Any) -> list[Monitor]:
    if trainer.state.fn != "fit":
        return []
    found = [
        Monitor("plateau", config.monitor, config.interval == "step")
        for config in trainer.lr_scheduler_configs
        if config.reduce_on_plateau and config.monitor and trainer.lightning_module.automatic_optimization
    ]
    for callback in trainer.callbacks:
        if isinstance(callback, classes("callbacks.EarlyStopping")):
            found.append(Monitor("early stop", callback.monitor))
        elif isinstance(callback, classes("callbacks.ModelCheckpoint")) and callback.monitor:
            # Keeping all checkpoints, or none, takes no decision.
            found += [Monitor("checkpoint", callback.monitor)] if callback.save_top_k > 0 else []
    return found


def before_monitors_act(trainer: Any, patches: Patches, settle: Callable[[], None]) -> None:
    """Let `settle` change the values after they are reduced and before a monitor reads them."""

    def act() -> None:
        if not trainer.sanity_checking:
            trainer.callback_metrics  # noqa: B018  (the reduction that the monitor would start)
            settle()

    call_before(patches, private(trainer, "fit_loop.epoch_loop"), "_get_monitor_value", act)
    for callback in trainer.callbacks:
        if isinstance(callback, classes("callbacks.EarlyStopping")):
            call_before(patches, callback, "_run_early_stopping_check", act)
        elif isinstance(callback, classes("callbacks.ModelCheckpoint")) and callback.monitor:
            call_before(patches, callback, "_monitor_candidates", act)


def replace_step_value(trainer: Any, name: str, value: float) -> None:
    shown = monitor_values(trainer)
    shown[name] = torch.full_like(shown[name], value)
    for item in logged(collection(trainer)):
        if name in (item.name, item.step_name) and item.step_value is not None:
            item._entry._forward_cache = shown[name]


def compute_synced(item: Logged) -> None:
    """Work out a logged torchmetrics object over all ranks, whatever its `sync_on_compute` says."""
    assert item.metric is not None
    with Patches() as briefly:
        briefly.set(item.metric, "_to_sync", True)
        item.metric._computed = None
        item.epoch_value = item.metric.compute()


def switch_off_reductions(results: Any, patches: Patches) -> None:
    """Keys logged from now on run no collective, so that ranks may log unequally often."""

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"sync_dist_fn": _unreduced})

    def forget() -> None:
        for key in [key for key, entry in results.items() if entry.meta.sync.fn is _unreduced]:
            del results[key]

    results.clear()  # Lightning refuses a key that was logged before with another function
    patches.wrap(results, "log", torch.compiler.disable(wrapper))
    patches.defer(forget)


def _unreduced(value: Any, *_: Any, **__: Any) -> Any:
    return value


def add_empty_key(trainer: Any, meta: dict[str, Any]) -> None:
    """Log, with no weight, a key that only the ranks with batches have logged."""
    module, results, arguments = trainer.lightning_module, collection(trainer), dict(meta)
    neutral = {"min": torch.inf, "max": -torch.inf}.get(meta["reduce_fx"], 0.0)
    attribute = meta["metric_attribute"]
    value = module.get_submodule(attribute) if attribute else torch.tensor(neutral, device=module.device)
    with Patches() as briefly:
        briefly.set(results, "dataloader_idx", arguments.pop("dataloader_idx"))
        results.log(arguments.pop("fx"), arguments.pop("name"), value, batch_size=0, **arguments)


def read_loaders_at_the_end(trainer: Any, patches: Patches, loop: Any, count: int) -> Callable[[], None]:
    """Put off each loader's reduction, which a rank without batches would skip. Returns what does them all."""
    store = private(loop, "_store_dataloader_outputs")
    patches.wrap(loop, "_store_dataloader_outputs", lambda _: None)

    def read_all() -> None:
        for index in range(count):
            collection(trainer).dataloader_idx = index if count > 1 else None
            store()

    return read_all


def metric_updates(metric: Metric) -> int:
    return int(private(metric, "_update_count"))


def metric_states(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in private(metric, "_defaults")}


def was_computed(metric: Metric) -> bool:
    """Whether `compute` was called since the last update."""
    return private(metric, "_computed") is not None
