"""Proxies for the user's loaders, and reading a loader's samples as they are before collation."""

import copy
import pickle
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import cast

from torch.utils.data import DataLoader

from lightning_ddp_guard.preflight.record.randomness import SharedRandomStream
from lightning_ddp_guard.preflight.record.records import (
    RecordedBatch,
)
from lightning_ddp_guard.preflight.record.store import DiskStore, try_to_pack


class LoaderProxy:
    """The loader in every respect but its length and its batches."""

    _length: int | None
    _batches: Callable[[], Iterator[object]]

    def __init__(self, loader: Iterable[object], length: int | None, batches: Callable[[], Iterator[object]]) -> None:
        vars(self).update(_loader=loader, _length=length, _batches=batches)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DataLoader if isinstance(self._loader, DataLoader) else LoaderProxy

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._loader, name, value)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return self._length

    def __iter__(self) -> Iterator[object]:
        return self._batches()


@dataclass
class _WithSamples:
    batch: object
    samples: bytes | None
    size: int


@dataclass
class _KeepSamples:
    """A collate function that sends the samples along, since it may run in a worker."""

    collate: Callable[..., object]

    def __call__(self, samples: object) -> _WithSamples:
        if not isinstance(samples, list):
            return _WithSamples(self.collate(samples), None, 0)
        packed, size = try_to_pack(samples), len(samples)  # first, as collation may change them in place
        return _WithSamples(self.collate(samples), packed, size)


def length_of(loader: Iterable[object]) -> int | None:
    try:
        return len(cast(Sized, loader))
    except (TypeError, NotImplementedError):
        return None


def _iterator_with_samples(loader: Iterable[object], iterate: Callable[..., object] = iter) -> Iterator[object]:
    iterates_as_usual = type(loader).__iter__ is DataLoader.__iter__
    if iterates_as_usual and isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        loader = copy.copy(loader)
        loader.collate_fn, loader.pin_memory = _KeepSamples(loader.collate_fn), False
    return cast(Iterator[object], iterate(loader))


def record_batches(
    loader: Iterable[object],
    log: list[RecordedBatch],
    store: DiskStore,
    randomness: SharedRandomStream,
    iterate: Callable[..., object] = iter,
) -> Iterator[object]:
    with randomness.loading():
        iterator = _iterator_with_samples(loader, iterate)
    end = object()
    while True:
        with randomness.loading():
            item = next(iterator, end)
        if item is end:
            return
        if not isinstance(item, _WithSamples):
            item = _WithSamples(item, None, 0)
        samples, collated = (packed and store.put(packed) for packed in (item.samples, try_to_pack(item.batch)))
        log.append(RecordedBatch(samples or None, collated or None, item.size))
        yield item.batch


def read_samples(loader: Iterable[object]) -> Iterator[object]:
    """As they would come out of the store."""
    for item in _iterator_with_samples(loader):
        if isinstance(item, _WithSamples) and item.samples:
            yield from pickle.loads(item.samples)
        else:
            return


def read_batches(loader: Iterable[object]) -> Iterator[object]:
    for batch in loader:
        yield pickle.loads(packed) if (packed := try_to_pack(batch)) else None
