"""Loaders: which ones are live, what Lightning did to them, and the indices that they hand out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils import _pytree
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_ddp_guard.compat import legacy
from lightning_ddp_guard.compat.loops import Act, call_before
from lightning_ddp_guard.compat.patches import Patches, Unavailable, private


def _flattened(loaders: Any) -> list[Any]:
    if loaders is None:
        return []
    return list(loaders.flattened) if hasattr(loaders, "flattened") else _pytree.tree_leaves(loaders)


def evaluation_loop(trainer: Any) -> Any:
    if trainer.state.fn == "fit":
        return private(trainer, "fit_loop.epoch_loop.val_loop")
    return private(trainer, "test_loop" if trainer.testing else "validate_loop")


def training_loaders(trainer: Any) -> list[Any]:
    if legacy.applies(trainer):
        return legacy.training_loaders(trainer)
    return _flattened(private(trainer, "fit_loop._combined_loader"))


def evaluation_loaders(trainer: Any) -> list[Any]:
    if legacy.applies(trainer):
        return list(private(evaluation_loop(trainer), "dataloaders"))
    return _flattened(private(evaluation_loop(trainer), "_combined_loader"))


def evaluation_batch_limits(trainer: Any) -> list[float]:
    if legacy.applies(trainer):
        return list(private(evaluation_loop(trainer), "_get_max_batches")())
    return list(private(evaluation_loop(trainer), "max_batches"))


def before_evaluation_iterators(trainer: Any, patches: Patches, act: Act) -> None:
    call_before(patches, evaluation_loop(trainer), "reset", act)


def after_evaluation_batches(trainer: Any, patches: Patches, act: Act) -> None:
    """And before any of their values is reduced."""
    if legacy.applies(trainer):
        raise Unavailable("Lightning 1.9 reduces each evaluation loader's values as soon as it ends")
    call_before(patches, evaluation_loop(trainer), "on_run_end", act)


def around_data_setup(trainer: Any, patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Where the user's `train_dataloader` and `val_dataloader` run during a fit."""
    if legacy.applies(trainer):
        legacy.around_data_setup(trainer, patches, wrapper)
        return
    for loop in (trainer.fit_loop, evaluation_loop(trainer)):
        patches.wrap(loop, "setup_data", wrapper)


def split_by_loader(trainer: Any, batch: Any) -> list[Any]:
    """A combined training batch as one part for each loader."""
    if legacy.applies(trainer):
        return legacy.split_by_loader(trainer, batch)
    spec = getattr(private(trainer, "fit_loop._combined_loader"), "_spec", None)
    return _split(batch, spec) if spec is not None else [batch]


def _split(batch: Any, spec: Any) -> list[Any]:
    if spec.type is None:
        return [batch]
    children = spec.children() if hasattr(spec, "children") else spec.children_specs
    parts = batch.values() if isinstance(batch, dict) else batch
    return [leaf for part, child in zip(parts, children) for leaf in _split(part, child)]


def on_sampler_injection(trainer: Any, patches: Patches, note: Callable[[Any, Any, bool], None]) -> None:
    """Tell `note` of the user's loader, the one that Lightning made of it, and whether it is for training."""

    def wrapper(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        given = legacy.uncycled(loader)
        prepared = original(loader, *args, **kwargs)
        note(given, legacy.uncycled(prepared), kwargs.get("mode") == "train")
        return prepared

    patches.wrap(private(trainer, "_data_connector"), "_prepare_dataloader", wrapper)


def wrapped_sampler(sampler: Any) -> Any:
    """The user's sampler inside Lightning's `DistributedSamplerWrapper`, or None."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def wrapped_sampler_indices(sampler: Any) -> list[Any] | None:
    """What the user's sampler yielded this epoch, as the wrapper listed it."""
    return getattr(getattr(sampler, "dataset", None), "_sampler_list", None)


def sampler_of(loader: Any) -> Any:
    """The sampler that decides the order: a batch sampler's own where it has one."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batches is None else getattr(batches, "sampler", batches)


def declared_batch_size(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None)
    size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def is_stream(loader: Any) -> bool:
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def has_plain_iterator(loader: Any) -> bool:
    """Whether torch's own iterator serves this loader, in order. Stateful loaders bring their own."""
    return (
        isinstance(loader, DataLoader)
        and type(loader)._get_iterator is DataLoader._get_iterator
        and type(loader).__iter__ is DataLoader.__iter__
        and getattr(loader, "in_order", True)
    )


class IndexTap:
    """Stands between one loader iterator and its sampler. `draw` makes each pass over the sampler."""

    def __init__(self, source: Any, draw: Callable[[Any], Iterable[Any]], ahead: int) -> None:
        self._source, self._draw = source, draw
        self.in_flight: deque[Any] = deque(maxlen=ahead)  # handed to the loader, not yet delivered

    def __iter__(self) -> Iterator[Any]:
        self.in_flight.clear()
        return self._noting(iter(self._draw(self._source)))

    def _noting(self, iterator: Iterator[Any]) -> Iterator[Any]:
        for indices in iterator:
            # A sampler may fill the same list again for its next batch.
            self.in_flight.append(indices.copy() if isinstance(indices, list) else indices)
            yield indices

    def __len__(self) -> int:
        return len(self._source)


def tap_indices(loader: Any, patches: Patches, draw: Callable[[Any], Iterable[Any]]) -> None:
    """Give each new iterator a tap. The loader's own attributes change only while the iterator is made."""

    def wrapper(original: Callable[[], Any]) -> Any:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        ahead = 4 + loader.num_workers * (loader.prefetch_factor or 0)
        with Patches() as briefly:
            briefly.set(loader, name, IndexTap(getattr(loader, name), draw, ahead))
            return original()

    patches.wrap(loader, "_get_iterator", wrapper)


def around_new_iterators(loader: Any, patches: Patches, wrapper: Callable[..., Any]) -> None:
    patches.wrap(loader, "_get_iterator", wrapper)


class LoaderPatches:
    """Patches for each loader, let go of with the loader, since reloading makes new ones every epoch."""

    def __init__(self, owner: Patches) -> None:
        self._held: dict[int, tuple[Any, Patches]] = {}
        owner.defer(lambda: self.keep_only([]))

    def fresh(self, loader: Any) -> Patches | None:
        """None for a loader that is patched already, or whose iterator is not torch's own."""
        if id(loader) in self._held or not has_plain_iterator(loader):
            return None
        self._held[id(loader)] = loader, Patches()
        return self._held[id(loader)][1]

    def keep_only(self, loaders: list[Any]) -> None:
        for key in self._held.keys() - set(map(id, loaders)):
            self._held.pop(key)[1].undo()


def _live_iterators(trainer: Any) -> list[Any]:
    if legacy.applies(trainer):
        return legacy.live_iterators(trainer)
    combined = private(trainer, "fit_loop._combined_loader")
    return list(getattr(getattr(combined, "_iterator", None), "iterators", ()))


def delivered_indices(trainer: Any, position: int) -> Any:
    """The indices of the batch that a training loader just delivered, or None. Ask once a batch."""
    iterators = _live_iterators(trainer)
    tap = getattr(iterators[position], "_index_sampler", None) if position < len(iterators) else None
    return tap.in_flight.popleft() if isinstance(tap, IndexTap) and tap.in_flight else None


def stop_workers(loader: Any) -> None:
    """Make persistent workers start again, with a fresh copy of the dataset."""
    if (iterator := getattr(loader, "_iterator", None)) is not None and hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
        loader._iterator = None


def restart_training_iterator(trainer: Any) -> None:
    if not legacy.applies(trainer):  # which makes no iterator ahead of the epoch
        iter(private(trainer, "fit_loop._data_fetcher"))


def has_length(value: Any) -> bool:
    try:
        len(value)
    except (TypeError, NotImplementedError):
        return False
    return True


def is_stock_shard(sampler: Any) -> bool:
    """Whether this is `DistributedSampler`, or Lightning's wrapper, with the iteration that they come with."""
    stock = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    return stock or (type(sampler).__name__ == "DistributedSamplerWrapper" and wrapped_sampler(sampler) is not None)


def before_transfer(trainer: Any, patches: Patches, note: Callable[[Any], None]) -> None:
    """Show `note` whatever is about to move to the device."""

    def wrapper(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        note(batch)
        return original(batch, *args, **kwargs)

    patches.wrap(trainer.strategy, "batch_to_device", wrapper)


def transfers_training_batch(trainer: Any) -> bool:
    """Whether the transfer in progress is the training loop's own. Users' hooks move batches too."""
    return trainer.training and private(trainer.lightning_module, "_current_fx_name") == "batch_to_device"
