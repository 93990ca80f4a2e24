"""The batches of the one process, made from those of the ranks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, cast

from torch.utils.data import DataLoader

from lightning_ddp_guard.preflight.record import loaders, ordering
from lightning_ddp_guard.preflight.record.batches import Unjoinable, concatenate, shapes_in, starts_with
from lightning_ddp_guard.preflight.record.randomness import SharedRandomStream, seed, stream_state
from lightning_ddp_guard.preflight.record.records import (
    LoaderLog,
    NotComparable,
    ProcessRecord,
    RecordedBatch,
    RunSpec,
)
from lightning_ddp_guard.preflight.record.store import DiskStore, digest, try_to_pack

_T = TypeVar("_T")
_Batches = Sequence[Sequence[RecordedBatch]]


def _content(value: object) -> str:
    return digest(try_to_pack(value) or b"")


def _cut(items: Sequence[_T], sizes: Iterable[int]) -> list[list[_T]]:
    rest = iter(items)
    return [list(itertools.islice(rest, size)) for size in sizes]


class LoaderReplay:
    """One loader's batches from all ranks."""

    def __init__(
        self,
        loader: Iterable[object],
        logs: list[LoaderLog],
        run: RunSpec,
        store: DiskStore,
        randomness: SharedRandomStream,
        record: ProcessRecord,
    ) -> None:
        self._loader, self._store, self._randomness, self._record = loader, store, randomness, record
        self._validates = logs[0].validates
        # Where every rank validates on the whole set, so does one process: once.
        self._logs = logs[:1] if self._validates and all(log == logs[0] for log in logs) else logs
        self._split = run.split_validation and self._validates
        self._order = run.validation_order if self._validates and len(self._logs) > 1 else "ranks"
        self._limit = run.validation_batches if self._validates else None
        self._passes = itertools.count()

    def length(self) -> int | None:
        lengths = [log.length for log in self._logs if log.length is not None]
        if len(lengths) < len(self._logs):
            return None
        return sum(lengths) if self._split else max(lengths)

    def batches(self) -> Iterator[object]:
        index = next(self._passes)
        shards = [log.passes[index][: self._limit] for log in self._logs if log.passes[index:]]
        groups = [[batch for batch in row if batch] for row in itertools.zip_longest(*shards)]
        if self._split:
            groups = [[batch] for group in groups for batch in group]
        if self._order == "own" and groups:
            return self._in_own_order(shards, groups)
        if self._order == "backwards":
            groups = groups[::-1] if len(groups) > 1 else [group[::-1] for group in groups]
        return map(self._join, groups)

    def _in_own_order(self, shards: _Batches, groups: _Batches) -> Iterator[object]:
        """Batches of the same sizes, with the samples in the order that this process's loader has them in."""
        with self._randomness.loading():
            seed(0)  # a loader that shuffles must do so alike in every replay
            if all(part.samples for group in groups for part in group) and self._collates_alike(groups[0][0]):
                own = map(_content, loaders.read_samples(self._loader))
                samples, known = ordering.in_order_of(own, [self._samples(shard) for shard in shards], _content)
                batches = map(self._collate_later, _cut(samples, (sum(p.size for p in group) for group in groups)))
            else:
                own = map(_content, loaders.read_batches(self._loader))
                parts, known = ordering.in_order_of(own, shards, lambda part: _content(self._collated(part)))
                batches = map(self._join, _cut(parts, map(len, groups)))
        self._record.order_is_guessed |= not known
        return batches

    def _collate_later(self, samples: list[object]) -> object:
        with self._randomness.loading():
            return self._collate(samples)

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

    def _samples(self, parts: Sequence[RecordedBatch]) -> list[object]:
        return [sample for part in parts for sample in cast(list[object], self._store.get(part.samples or ""))]

    def _collated(self, part: RecordedBatch) -> object:
        return self._store.get(part.collated) if part.collated else None

    def _collate(self, samples: list[object]) -> object:
        return cast(DataLoader[object], self._loader).collate_fn(samples)  # only a DataLoader's samples are recorded

    def _collates_alike(self, part: RecordedBatch) -> bool:
        before, again = stream_state(), self._collate(self._samples([part]))
        return stream_state() == before and (not part.collated or starts_with(again, self._collated(part)))

    def _collate_union(self, parts: Sequence[RecordedBatch]) -> object:
        before, union = stream_state(), self._collate(self._samples(parts))
        if stream_state() == before and self._collates_alike(parts[0]):
            first = self._collate(self._samples(parts[:1]))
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
