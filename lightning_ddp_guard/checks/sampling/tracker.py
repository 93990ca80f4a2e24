"""The bounded evidence that one training loader leaves on one rank."""

import math
from collections import Counter
from numbers import Integral
from typing import Any, TypedDict

from torch import Tensor

from lightning_ddp_guard.checks.sampling import chain, contents
from lightning_ddp_guard.checks.sampling.contents import Sample
from lightning_ddp_guard.checks.sampling.members import members_of
from lightning_ddp_guard.checks.sampling.order import OrderTracker
from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.runtime import batches
from lightning_ddp_guard.runtime.fingerprint import combine

HEAD = 64  # samples from the start of an epoch
MAX_KEPT = 512  # on one rank
MAX_KEPT_IN_ALL = 4096
MIN_SENT = 8
CONTENT_EPOCHS = 3
_LISTED = 2048


class Samples(TypedDict):
    """The head of the epoch comes first in each column."""

    epoch: int
    head: int
    indices: list[int | None]
    contents: list[int | None]
    tags: list[int | None]
    progress: float
    shuffled: bool
    plan: str  # what decides the permutation
    replacement: bool
    workers_repeat: bool


class Tracker:
    def __init__(self, world_size: int, order: OrderTracker) -> None:
        self.order = order
        self._world_size = world_size
        self.budget = max(MIN_SENT, min(MAX_KEPT, MAX_KEPT_IN_ALL // world_size))
        self.epochs = 0
        self.loader: Any = None
        self._by_index = False

    def begin_epoch(self, loader: Any, epoch: int) -> None:
        self.loader, self._epoch = loader, epoch
        self.epochs += 1
        self._head: list[tuple[int | None, Sample | None, int]] = []  # index, contents and batch number
        self._rest: list[tuple[int | None, Sample | None, int]] = []
        self._batches = 0
        self._length = len(loader) if loaders.has_length(loader) else None
        size = len(loader.dataset) if not loaders.is_stream(loader) and loaders.has_length(loader.dataset) else 0
        # A prime, since a power of two would fall in step with the sharding.
        self._stride = _prime_from(math.ceil(size / (self.budget * self._world_size)))
        # Indices say nothing of the order where the dataset maps them anew each epoch.
        self._remapped = chain.shuffling_dataset(loader) is not None
        self.order.begin()

    def passes_over(self, delivered: Any) -> bool:
        """Most batches hold nothing to note. This counts such a batch, at little cost."""
        if len(self._head) < HEAD or self.order.wants_more():
            return False
        if delivered is None:
            idle = len(self._head) + len(self._rest) >= self.budget
        else:
            plain = (
                type(delivered) is list and bool(delivered) and type(delivered[0]) is int and type(delivered[-1]) is int
            )
            idle = len(self._rest) >= 2 * self.budget or (plain and all(map(self._stride.__rmod__, delivered)))
        self._batches += idle
        return idle

    def note(self, batch: Any, delivered: Any, counters: dict[int, int | None] | None) -> None:
        """`counters` are the chain's epochs as the sampler began to draw, if it has just done so."""
        self._batches += 1
        if self._length is not None and self._batches > self._length:
            return  # a shorter loader is being cycled
        indices = _as_indices(delivered)
        self._by_index = indices is not None
        if self._batches == 1:
            self.order.note_counters(chain.epoch_counters(self.loader) if counters is None else counters)
        if indices is not None and self.order.wants_more():
            if self._remapped:
                self._add_contents(contents.samples_of(batch, len(indices), range(min(len(indices), HEAD))))
            else:
                self.order.add(indices, self.loader, self._epoch, by_index=True)
        padded = indices is not None and self._batches == self._length != 1  # padding lies in the last batch
        with_contents = self.epochs <= CONTENT_EPOCHS
        room = HEAD - len(self._head)
        if indices is None:
            if not (
                self.order.wants_more()
                or (with_contents and len(self._head) + len(self._rest) < max(HEAD, self.budget))
            ):
                return
            size = batches.leading_size(batch)
            rows = list(range(min(size or 1, MAX_KEPT if with_contents else HEAD)))
        else:
            size, stride = len(indices), self._stride
            rows = list(range(min(room, size)))
            if len(self._rest) < 2 * self.budget:
                rows += [row for row in range(len(rows), size) if indices[row] % stride == 0]
        samples: list[Any] = (
            contents.samples_of(batch, size, rows) if rows and (with_contents or indices is None) else []
        )
        if indices is None and self.order.wants_more():
            self._add_contents(samples)
        if not padded and (indices is not None or with_contents):
            samples = samples if len(samples) == len(rows) or indices is None else [None] * len(rows)
            entries = [(indices[row] if indices else None, sample, self._batches) for row, sample in zip(rows, samples)]
            self._head += entries[:room]
            self._rest += entries[room:][: 2 * self.budget - len(self._rest)]

    def _add_contents(self, samples: list[Sample]) -> None:
        digests = [contents.signature(sample, list(sample)) for sample in samples]
        self.order.add(digests, self.loader, self._epoch, by_index=False)

    def end_epoch(self) -> None:
        self.order.close(self.loader, self._epoch, self._by_index and not self._remapped)

    def samples(self) -> Samples | None:
        if not self._head:
            return None
        head = [sample for _, sample, _ in self._head if sample is not None]
        varying = contents.varying_leaves(head)
        telling = contents.telling_leaves(head, [index for index, _, _ in self._head]) if head else []
        sent_head = self._head[: self.budget]
        picked = [e for e in self._head[self.budget :] if e[0] is not None and e[0] % self._stride == 0]
        entries = [*sent_head, *picked, *self._rest][: len(sent_head) + 2 * self.budget]
        sampler = loaders.sampler_of(self.loader)
        listed = (loaders.wrapped_sampler_indices(sampler) or [])[:_LISTED]
        listed = _as_indices(listed) or []
        return {
            "epoch": self._epoch,
            "head": len(sent_head),
            "indices": [index for index, _, _ in entries],
            "contents": [contents.signature(s, varying) if s and varying else None for _, s, _ in entries],
            "tags": [contents.signature(s, telling) if s and telling else None for _, s, _ in entries],
            "progress": min(1, self._batches / self._length) if self._by_index and self._length else 1,
            "shuffled": self.order.varies or chain.shuffler(self.loader) is not None,
            "plan": " ".join(
                f"{s.seed}" if s.shuffle else "" for s in chain.shard_samplers(self.loader, self._world_size)
            )
            + (f"/{combine(listed)}" if listed else ""),
            "replacement": len(set(listed)) < len(listed)
            or any(map(chain.draws_with_replacement, chain.links(self.loader, datasets=False))),
            "workers_repeat": self._workers_repeat(varying),
        }

    def _workers_repeat(self, varying: list[str]) -> bool:
        """Workers deliver in turn, so the batch number says which one a sample came from."""
        workers = getattr(self.loader, "num_workers", 0)
        if workers < 2 or not loaders.is_stream(self.loader) or not varying:
            return False
        by_worker: list[list[int]] = [[] for _ in range(workers)]
        for _, sample, number in (*self._head, *self._rest):
            by_worker[(number - 1) % workers].append(contents.signature(sample or {}, varying))
        first, second = by_worker[:2]
        shortest = min(len(first), len(second))
        if first[:shortest] == second[:shortest]:
            return len(set(first[:shortest])) >= MIN_SENT
        once = [value for value, count in Counter(first).items() if count == 1]  # each in its own order
        return len(once) >= 2 * MIN_SENT and len(set(once) & set(second)) >= 0.75 * len(first)

    def layout(self) -> dict[str, Any]:
        """What the loader is made of, once a fit."""
        loader = self.loader
        found: dict[str, Any] = {
            "stream": loaders.is_stream(loader),
            "workers": getattr(loader, "num_workers", 0),
        }
        found["repeats"] = chain.repeats_on_purpose(loader)
        if found["stream"] or not loaders.has_length(loader.dataset):
            return found
        sampler, members = loaders.sampler_of(loader), members_of(loader.dataset)
        per_batch = loaders.declared_batch_size(loader)
        share = len(sampler) if sampler is not loader.batch_sampler and loaders.has_length(sampler) else None
        found |= {
            "size": len(loader.dataset),
            "share": share or (self._length * per_batch if self._length and per_batch else None),
            "injected": loaders.is_stock_shard(sampler) and sampler.num_replicas > 1,
            "members": members and members.summary() | {"named": members.named, "sample": members.sample(MIN_SENT)},
        }
        if (listed := loaders.wrapped_sampler_indices(sampler)) is not None:
            stride = _prime_from(math.ceil(len(listed) / self.budget))
            picked = [i for i in listed if isinstance(i, Integral) and i % stride == 0][: 2 * self.budget]
            wrapped = loaders.wrapped_sampler(sampler)
            found["source"] = {
                "length": len(listed),
                "picked": _as_indices(picked),
                "name": type(wrapped).__name__,
            }
        return found


def _as_indices(delivered: Any) -> list[int] | None:
    delivered = delivered.tolist() if isinstance(delivered, Tensor) or hasattr(delivered, "__array__") else delivered
    listed = delivered if isinstance(delivered, list | tuple) else [delivered]
    if listed and type(listed[0]) is int and type(listed[-1]) is int:
        return listed if isinstance(listed, list) else list(listed)
    whole = all(isinstance(i, Integral) or (isinstance(i, Tensor) and i.numel() == 1) for i in listed)
    return [int(index) for index in listed] if listed and whole else None


def _prime_from(number: int) -> int:
    while number > 3 and any(number % divisor == 0 for divisor in range(2, math.isqrt(number) + 1)):
        number += 1
    return max(number, 1)
