"""Proxies for the user's loaders: on a rank they record samples, in the one process they replay them."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import cast

from torch.utils.data import DataLoader

from lightning_ddp_guard.preflight.record.batches import Unjoinable, concatenate, shapes_in, starts_with
from lightning_ddp_guard.preflight.record.randomness import SharedRandomStream, stream_state
from lightning_ddp_guard.preflight.record.records import (
    VALIDATION_BATCHES,
    LoaderLog,
    NotComparable,
    ProcessRecord,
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


def _iterator_with_samples(loader: Iterable[object]) -> Iterator[object]:
    iterates_as_usual = type(loader).__iter__ is DataLoader.__iter__
    if iterates_as_usual and isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        loader = copy.copy(loader)
        loader.collate_fn, loader.pin_memory = _KeepSamples(loader.collate_fn), False
    return iter(loader)


def record_batches(
    loader: Iterable[object], log: list[RecordedBatch], store: DiskStore, randomness: SharedRandomStream
) -> Iterator[object]:
    with randomness.loading():
        iterator = _iterator_with_samples(loader)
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


class LoaderReplay:
    """One loader's batches from all ranks."""

    def __init__(
        self,
        loader: Iterable[object],
        logs: list[LoaderLog],
        split: bool,
        store: DiskStore,
        randomness: SharedRandomStream,
        record: ProcessRecord,
    ) -> None:
        self._loader, self._store, self._randomness, self._record = loader, store, randomness, record
        self._validates = logs[0].validates
        # Where every rank validates on the whole set, so does one process: once.
        self._logs = logs[:1] if self._validates and all(log == logs[0] for log in logs) else logs
        self._split = split and self._validates
        self._passes = itertools.count()

    def length(self) -> int | None:
        lengths = [log.length for log in self._logs if log.length is not None]
        if len(lengths) < len(self._logs):
            return None
        return sum(lengths) if self._split else max(lengths)

    def batches(self) -> Iterator[object]:
        index = next(self._passes)
        limit = VALIDATION_BATCHES if self._validates else None
        rows = itertools.zip_longest(*(log.passes[index][:limit] for log in self._logs if log.passes[index:]))
        groups = [[batch for batch in row if batch] for row in rows]
        return map(self._join, [[batch] for group in groups for batch in group] if self._split else groups)

    def _join(self, parts: Sequence[RecordedBatch]) -> object:
        try:
            with self._randomness.loading():
                if all(part.samples for part in parts):
                    return self._collate_union(parts)
                self._record.concatenated |= not self._validates
                return self._concatenate(parts)
        except Unjoinable as error:
            cause = "collate_fn is random" if parts[0].samples else "loader makes whole batches by itself"
            raise NotComparable(
                f"The ranks' batches cannot be joined: the {cause}, and {error}. Let a DataLoader batch"
                " single samples, with random changes made in the dataset and not in collate_fn."
            ) from None

    def _collate(self, parts: Sequence[RecordedBatch]) -> object:
        samples = [s for part in parts for s in cast(list[object], self._store.get(part.samples or ""))]
        return cast(DataLoader[object], self._loader).collate_fn(samples)  # only a DataLoader's samples are recorded

    def _collate_union(self, parts: Sequence[RecordedBatch]) -> object:
        before = stream_state()
        union, first = self._collate(parts), self._collate(parts[:1])
        recorded = self._store.get(parts[0].collated) if parts[0].collated else first
        if stream_state() == before and starts_with(first, recorded):
            self._record.reordered |= not self._validates and not starts_with(union, first)
            return union
        # Collation is random, so only the ranks' own results will do. The union shows what shape to expect.
        joined = self._concatenate(parts)
        shapes, size = shapes_in(joined), sum(part.size for part in parts)
        if len(parts) > 1 and (shapes != shapes_in(union) or any(s[0] != size for s in shapes if s)):
            raise Unjoinable("its tensors do not have one row for each sample")
        return joined

    def _concatenate(self, parts: Sequence[RecordedBatch]) -> object:
        batches = [self._store.get(part.collated) for part in parts if part.collated]
        if len(batches) < len(parts):
            raise Unjoinable("a batch cannot be pickled")
        return concatenate(batches) if len(batches) > 1 else batches[0]
