"""torch's loaders: what they declare, and the indices that they hand out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import TypeGuard, cast
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_ddp_guard.taps.patches import Call, private, replaced
from lightning_ddp_guard.taps.tap import Taps

Loader = DataLoader[object]
Shard = DistributedSampler[object]
Draw = Callable[[Iterable[object]], Iterable[object]]  # makes one pass over a sampler
MAX_UNDELIVERED = 256  # batches that a loop may fetch before anyone asks for their indices


def wrapped_sampler(sampler: object) -> object:
    """The user's sampler inside a `DistributedSamplerWrapper`, or None."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def wrapped_sampler_indices(sampler: object) -> list[object] | None:
    """What the user's sampler yielded this epoch, as the wrapper listed it."""
    return getattr(getattr(sampler, "dataset", None), "_sampler_list", None)


def sampler_of(loader: object) -> object:
    """The sampler that decides the order: a batch sampler's own where it has one."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batches is None else getattr(batches, "sampler", batches)


def declared_batch_size(loader: object) -> int | None:
    size = getattr(loader, "batch_size", None)
    size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def length_of(value: object) -> int | None:
    try:
        return len(cast(Sized, value))
    except (TypeError, NotImplementedError):
        return None


def is_indexed(loader: object) -> TypeGuard[Loader]:
    """Whether it is torch's loader, over a map-style dataset."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def has_own_iteration(loader: object) -> bool:
    """Such a loader may never use its sampler or its dataset."""
    return not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__


def is_sampled(loader: object) -> TypeGuard[Loader]:
    """Whether its sampler picks from its dataset. Anything else is a stream, known by what it delivers."""
    return is_indexed(loader) and not has_own_iteration(loader)


def has_plain_iterator(loader: object) -> TypeGuard[Loader]:
    """Whether torch's own iterator serves this loader, in order. Stateful loaders bring their own."""
    if not isinstance(loader, DataLoader) or has_own_iteration(loader):
        return False
    return type(loader)._get_iterator is DataLoader._get_iterator and getattr(loader, "in_order", True)


def is_stock_shard(sampler: object) -> TypeGuard[Shard]:
    """Whether this is `DistributedSampler`, or Lightning's wrapper, with the iteration that they come with."""
    stock = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    return stock or (type(sampler).__name__ == "DistributedSamplerWrapper" and wrapped_sampler(sampler) is not None)


def batches_drawn_ahead(loader: Loader) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


def stop_workers(loader: object) -> None:
    """Make persistent workers start again, with a fresh copy of the dataset."""
    if (iterator := getattr(loader, "_iterator", None)) is not None and hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
        vars(loader)["_iterator"] = None


class _TappedSampler:
    """Stands between one loader iterator and its sampler."""

    def __init__(self, source: Iterable[object], draw: Draw, ahead: int) -> None:
        self._source, self._draw = source, draw
        self.in_flight: deque[object] = deque(maxlen=ahead)  # handed to the loader, not yet delivered

    def __iter__(self) -> Iterator[object]:
        self.in_flight.clear()
        return self._noting(iter(self._draw(self._source)))

    def _noting(self, iterator: Iterator[object]) -> Iterator[object]:
        for indices in iterator:
            # A sampler may fill the same list again for its next batch.
            self.in_flight.append(indices.copy() if isinstance(indices, list) else indices)
            yield indices

    def __len__(self) -> int:
        return len(cast(Sized, self._source))


def around_new_iterators(taps: Taps, act: Callable[[Call, Loader], object]) -> None:
    """The tap lies on the class, so a loader and its copies hold nothing of it."""
    taps.around(DataLoader, "_get_iterator", act)


class IndexTaps:
    """Passes the indices of chosen loaders through a function. An earlier set sees what a later one lets through."""

    def __init__(self, taps: Taps) -> None:
        self._draws: WeakKeyDictionary[Loader, Callable[[Loader, Iterable[object]], Iterable[object]]]
        self._draws = WeakKeyDictionary()
        around_new_iterators(taps, self._make_iterator)
        taps.defer(self._draws.clear)

    def follow(self, loader: object, draw: Callable[[Loader, Iterable[object]], Iterable[object]]) -> None:
        """From its next iterator on. Streams, and loaders with an iterator of their own, are left alone."""
        if has_plain_iterator(loader) and is_indexed(loader):
            self._draws[loader] = draw

    def keep_only(self, loaders: Sequence[object]) -> None:
        """Reloading makes new loaders every epoch."""
        for loader in [known for known in self._draws if not any(known is kept for kept in loaders)]:
            del self._draws[loader]

    def _make_iterator(self, make: Call, loader: Loader) -> None:
        if draw := self._draws.get(loader):
            ahead = MAX_UNDELIVERED + batches_drawn_ahead(loader)
            tapped = _TappedSampler(loader._index_sampler, partial(draw, loader), ahead)
            usual = private(DataLoader, "_index_sampler").fget
            # Not on the loader itself, whose samplers are read while its iterator begins to draw.
            with replaced(DataLoader, "_index_sampler", property(lambda it: tapped if it is loader else usual(it))):
                make(loader)


def delivered_indices(iterator: object) -> object:
    """The indices of the batch that an iterator just delivered, or None. Ask once a batch."""
    sampler = getattr(iterator, "_index_sampler", None)
    return sampler.in_flight.popleft() if isinstance(sampler, _TappedSampler) and sampler.in_flight else None
