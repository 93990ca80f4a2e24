"""The bounded evidence that one training loader leaves on one rank."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_ddp_guard.checks.sampling import chain, contents
from lightning_ddp_guard.checks.sampling.chain import Counters
from lightning_ddp_guard.checks.sampling.contents import Sample
from lightning_ddp_guard.checks.sampling.judges.layout import Layout, WrappedSampler
from lightning_ddp_guard.checks.sampling.judges.randomness import Drawn
from lightning_ddp_guard.checks.sampling.judges.samples import LoaderPast, Samples
from lightning_ddp_guard.checks.sampling.members import Members, members_of
from lightning_ddp_guard.checks.sampling.order import FIRST_ITEMS, OrderTracker, first_batch_digest
from lightning_ddp_guard.checks.sampling.shape import Shape
from lightning_ddp_guard.taps import batches, loaders
from lightning_ddp_guard.taps.fingerprint import combine

HEAD = 64  # samples from the start of an epoch
MAX_KEPT = 512  # on one rank
MAX_KEPT_IN_ALL = 4096
MIN_SENT = 8
CONTENT_EPOCHS = 3
_LISTED = 2048
_MAX_SCANNED = 1 << 20  # of a wrapped sampler's indices


class _Entry(NamedTuple):
    position: int | None  # in the dataset
    sample: Sample | None
    batch: int


class Tracker:
    def __init__(self, name: str, world_size: int, order: OrderTracker) -> None:
        self.name, self.order, self._world_size = name, order, world_size
        self.loader: object = None
        self.members: Members | None = None
        self.shape = Shape()
        self.past = LoaderPast()  # on rank 0
        self._budget = max(MIN_SENT, min(MAX_KEPT, MAX_KEPT_IN_ALL // world_size))
        self._epochs = 0

    def begin_epoch(self, loader: object, epoch: int) -> None:
        self.loader, self._epoch, self._length = loader, epoch, loaders.length_of(loader)
        self._epochs += 1
        self._head: list[_Entry] = []
        self._rest: list[_Entry] = []
        self._batches, self._by_index = 0, False
        size = loaders.length_of(loader.dataset) if loaders.is_sampled(loader) else None
        # A prime, since a power of two would fall in step with the sharding.
        self._stride = _prime_from(math.ceil((size or 0) / (self._budget * self._world_size)))
        # Indices say nothing of the order where the dataset maps them anew each epoch.
        self._remapped = chain.shuffling_dataset(loader) is not None
        self.order.begin(loader, epoch)

    def passes_over(self, delivered: object) -> bool:
        """Most batches hold nothing to note. This counts such a batch, at little cost."""
        if len(self._head) < HEAD or self.order.wants_more:
            return False
        if delivered is None:
            idle = len(self._head) + len(self._rest) >= self._budget
        elif type(delivered) is list and delivered and type(delivered[0]) is int and type(delivered[-1]) is int:
            idle = len(self._rest) >= 2 * self._budget or all(map(self._stride.__rmod__, delivered))
        else:
            idle = len(self._rest) >= 2 * self._budget
        self._batches += idle
        return idle

    def note(self, batch: object, delivered: object, counters: Counters | None) -> None:
        """`counters` are the chain's epochs as the sampler began to draw, if it has just done so."""
        self._batches += 1
        if self._length is not None and self._batches > self._length:
            return  # a shorter loader is being cycled
        indices = as_indices(delivered)
        self._by_index = indices is not None
        if self._batches == 1:
            self.order.counters = chain.epoch_counters(self.loader) if counters is None else counters
        self._note_contents(batch) if indices is None else self._note_indices(batch, indices)

    def _note_indices(self, batch: object, indices: list[int]) -> None:
        size = len(indices)
        if self.order.wants_more and self._remapped:
            self._note_order(contents.samples_of(batch, size, range(min(size, HEAD))))
        elif self.order.wants_more:
            self.order.add(indices, by_index=True)
        if self._batches == self._length != 1:  # padding lies in the last batch
            return
        rows = list(range(min(HEAD - len(self._head), size)))
        if len(self._rest) < 2 * self._budget:
            rows += [row for row in range(len(rows), size) if indices[row] % self._stride == 0][: 2 * self._budget]
        samples = contents.samples_of(batch, size, rows) if rows and self._epochs <= CONTENT_EPOCHS else []
        known = samples if len(samples) == len(rows) else [None] * len(rows)
        self._keep([_Entry(indices[row], sample, self._batches) for row, sample in zip(rows, known)])

    def _note_contents(self, batch: object) -> None:
        keeps = self._epochs <= CONTENT_EPOCHS
        if self.order.wants_more or (keeps and len(self._head) + len(self._rest) < max(HEAD, self._budget)):
            size = batches.leading_size(batch)
            samples = contents.samples_of(batch, size, range(min(size or 1, MAX_KEPT if keeps else HEAD)))
            if self.order.wants_more:
                self._note_order(samples)
            self._keep([_Entry(None, sample, self._batches) for sample in samples if keeps])

    def _note_order(self, samples: Sequence[Sample]) -> None:
        self.order.add(_whole_signatures(samples), by_index=False)

    def _keep(self, entries: list[_Entry]) -> None:
        room = HEAD - len(self._head)
        self._head += entries[:room]
        self._rest += entries[room:][: 2 * self._budget - len(self._rest)]

    def samples(self, loader_drew: Drawn) -> Samples | None:
        if not self._head:
            return None
        read = [entry.sample for entry in self._head if entry.sample is not None]
        varying = contents.varying_leaves(read)
        telling = contents.telling_leaves(read, [entry.position for entry in self._head]) if read else []
        head = self._head[: self._budget]
        picked = [e for e in self._head[self._budget :] if e.position is not None and e.position % self._stride == 0]
        entries = [*head, *picked, *self._rest][: len(head) + 2 * self._budget]
        listed = as_indices((loaders.wrapped_sampler_indices(loaders.sampler_of(self.loader)) or [])[:_LISTED]) or []
        samplers = chain.links(self.loader, datasets=False)
        shards = chain.shard_samplers(self.loader, self._world_size)
        return Samples(
            self.name,
            self.shape,
            self._epoch,
            head=len(head),
            indices=[entry.position for entry in entries],
            contents=_signatures(entries, varying),
            tags=_signatures(entries, telling),
            progress=min(1, self._batches / self._length) if self._by_index and self._length else 1,
            shuffled=self.order.varies or chain.shuffler(self.loader) is not None,
            seeds=" ".join(str(shard.seed) if shard.shuffle else "" for shard in shards),
            seeded_by_hand=any(str(shard.seed) != os.environ.get("PL_GLOBAL_SEED", "0") for shard in shards),
            permutation=combine(listed),
            replacement=len(set(listed)) < len(listed) or any(map(chain.draws_with_replacement, samplers)),
            each_once=chain.always_starts_over(self.loader),
            workers_repeat=self._workers_repeat(varying),
            loader_drew=loader_drew,
            past=self.past,
        )

    def _workers_repeat(self, varying: list[str]) -> bool:
        """Workers deliver in turn, so the batch number says which one a sample came from."""
        workers = self.shape.workers
        if workers < 2 or not self.shape.iterable_dataset or not varying:
            return False
        by_worker: list[list[int]] = [[] for _ in range(workers)]
        for entry in (*self._head, *self._rest):
            by_worker[(entry.batch - 1) % workers].append(contents.signature(entry.sample or {}, varying))
        first, second = by_worker[:2]
        shortest = min(len(first), len(second))
        if first[:shortest] == second[:shortest]:
            return len(set(first[:shortest])) >= MIN_SENT
        once = [value for value, count in Counter(first).items() if count == 1]  # each in its own order
        return len(once) >= 2 * MIN_SENT and len(set(once) & set(second)) >= 0.75 * len(first)

    def describe(self, own_sampler: bool) -> Layout:
        """Once a fit."""
        loader, repeats = self.loader, chain.repeats_on_purpose(self.loader)
        workers, stream = getattr(loader, "num_workers", 0), not loaders.is_sampled(loader)
        if not loaders.is_sampled(loader) or (size := loaders.length_of(loader.dataset)) is None:
            self.shape = Shape(stream, not loaders.is_indexed(loader), workers, repeats)
            return Layout(self.name, self.shape)
        sampler, self.members = loaders.sampler_of(loader), members_of(loader.dataset)
        # A batch sampler of another kind may keep only a part of what its sampler gives.
        passes_all_on = loader.batch_sampler is None or type(loader.batch_sampler).__iter__ is BatchSampler.__iter__
        share = loaders.length_of(sampler) if passes_all_on else None
        share = share or (self._length or 0) * (loaders.declared_batch_size(loader) or 0) or None
        injected = loaders.is_stock_shard(sampler) and sampler.num_replicas > 1
        items = self.members.order_digest() if self.members and self.members.by_content else ""
        self.shape = Shape(
            False,
            False,
            workers,
            repeats,
            size,
            share,
            injected,
            items,
            own_sampler and isinstance(sampler, DistributedSampler),
        )
        return Layout(self.name, self.shape, self._wrapped(sampler), chain.share_that_is_dealt_again(loader))

    def _wrapped(self, sampler: object) -> WrappedSampler | None:
        if (listed := loaders.wrapped_sampler_indices(sampler)) is None or len(listed) > _MAX_SCANNED:
            return None
        stride = _prime_from(math.ceil(len(listed) / self._budget))
        picked = [index for index in as_indices(listed) or () if index % stride == 0][: 2 * self._budget]
        return WrappedSampler(type(loaders.wrapped_sampler(sampler)).__name__, len(listed), picked)


def _whole_signatures(samples: Sequence[Sample]) -> list[int]:
    return [contents.signature(sample, list(sample)) for sample in samples]


def first_batch_of_a_stream(batch: object) -> str:
    """As a tracker would note it."""
    size = batches.leading_size(batch)
    return first_batch_digest(_whole_signatures(contents.samples_of(batch, size, range(min(size or 1, FIRST_ITEMS)))))


def _signatures(entries: Sequence[_Entry], paths: Sequence[str]) -> list[int | None]:
    return [contents.signature(entry.sample, paths) if entry.sample and paths else None for entry in entries]


def as_indices(delivered: object) -> list[int] | None:
    delivered = delivered.tolist() if isinstance(delivered, Tensor | np.ndarray | np.generic) else delivered
    listed = delivered if isinstance(delivered, list | tuple) else [delivered]
    if listed and type(listed[0]) is int and type(listed[-1]) is int:
        return listed if isinstance(listed, list) else list(listed)
    whole = [int(i) for i in listed if isinstance(i, Integral) or (isinstance(i, Tensor) and i.numel() == 1)]
    return whole if whole and len(whole) == len(listed) else None


def _prime_from(number: int) -> int:
    while number > 3 and any(number % divisor == 0 for divisor in range(2, math.isqrt(number) + 1)):
        number += 1
    return max(number, 1)
