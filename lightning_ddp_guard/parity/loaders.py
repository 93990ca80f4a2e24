"""Stand-ins for the user's loaders: on a rank they record samples, in the one process they replay them."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from lightning_ddp_guard.parity import joining
from lightning_ddp_guard.parity.randomness import Randomness, stream_state
from lightning_ddp_guard.parity.records import VALIDATION_BATCHES, Batch, LoaderLog, NotComparable, Trace
from lightning_ddp_guard.parity.store import Store, try_to_pack


class StandIn:
    """The loader in every respect but its length and its batches."""

    def __init__(self, loader: Any, length: int | None, batches: Callable[[], Iterator[Any]]) -> None:
        vars(self).update(_loader=loader, _length=length, _batches=batches)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DataLoader if isinstance(self._loader, DataLoader) else StandIn

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


@dataclass
class _WithSamples:
    batch: Any
    samples: bytes | None
    size: int


@dataclass
class _KeepSamples:
    """A collate function that sends the samples along, since it may run in a worker."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> _WithSamples:
        if not isinstance(samples, list):
            return _WithSamples(self.collate(samples), None, 0)
        packed, size = try_to_pack(samples), len(samples)  # first, as collation may change them in place
        return _WithSamples(self.collate(samples), packed, size)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _iterator_with_samples(loader: Any) -> Iterator[Any]:
    if type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None:
        loader = copy.copy(loader)
        loader.collate_fn, loader.pin_memory = _KeepSamples(loader.collate_fn), False
    return iter(loader)


def record(loader: Any, log: list[Batch], store: Store, randomness: Randomness) -> Iterator[Any]:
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
        log.append(Batch(samples or None, collated or None, item.size))
        yield item.batch


class Replay:
    """One loader's batches from all ranks."""

    def __init__(
        self,
        loader: Any,
        logs: list[LoaderLog],
        split: bool,
        store: Store,
        randomness: Randomness,
        trace: Trace,
    ) -> None:
        self._loader, self._store, self._randomness, self._trace = loader, store, randomness, trace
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

    def batches(self) -> Iterator[Any]:
        index = next(self._passes)
        limit = VALIDATION_BATCHES if self._validates else None
        rows = itertools.zip_longest(*(log.passes[index][:limit] for log in self._logs if log.passes[index:]))
        groups = [[batch for batch in row if batch] for row in rows]
        return map(self._join, [[batch] for group in groups for batch in group] if self._split else groups)

    def _join(self, parts: Sequence[Batch]) -> Any:
        try:
            with self._randomness.loading():
                if all(part.samples for part in parts):
                    return self._collate_union(parts)
                self._trace.concatenated |= not self._validates
                return self._concatenate(parts)
        except joining.Unjoinable as error:
            cause = "collate_fn is random" if parts[0].samples else "loader makes whole batches by itself"
            raise NotComparable(
                f"The ranks' batches cannot be joined: the {cause}, and {error}. Let a DataLoader batch"
                " single samples, with random changes made in the dataset and not in collate_fn."
            ) from None

    def _collate(self, parts: Sequence[Batch]) -> Any:
        return self._loader.collate_fn([s for part in parts for s in self._store.get(part.samples or "")])

    def _collate_union(self, parts: Sequence[Batch]) -> Any:
        before = stream_state()
        union, first = self._collate(parts), self._collate(parts[:1])
        recorded = self._store.get(parts[0].collated) if parts[0].collated else first
        if stream_state() == before and joining.starts_with(first, recorded):
            self._trace.reordered |= not self._validates and not joining.starts_with(union, first)
            return union
        # Collation is random, so only the ranks' own results will do. The union shows what shape to expect.
        joined = self._concatenate(parts)
        shapes, size = joining.shapes_in(joined), sum(part.size for part in parts)
        if len(parts) > 1 and (shapes != joining.shapes_in(union) or any(s[0] != size for s in shapes if s)):
            raise joining.Unjoinable("its tensors do not have one row for each sample")
        return joined

    def _concatenate(self, parts: Sequence[Batch]) -> Any:
        batches = [self._store.get(part.collated) for part in parts if part.collated]
        if len(batches) < len(parts):
            raise joining.Unjoinable("a batch cannot be pickled")
        return joining.concatenate(batches) if len(batches) > 1 else batches[0]
