"""Passes over loaders. One is known to be a training epoch only when an optimizer step follows its first batches."""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader, Subset

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.frameworks.loop.reseeding import Reseeding
from lightning_ddp_guard.taps import batches, stack
from lightning_ddp_guard.taps.census import Census
from lightning_ddp_guard.taps.loaders import MAX_UNDELIVERED, Loader

MAX_UNDECIDED = 8
MAX_KEPT_BATCHES = 8
MAX_KEPT_BYTES = 64 << 20  # the first batch is kept whatever its size
PREFETCHED = 2
_clock = itertools.count()


class Pass:
    def __init__(self, loader: Loader, iterator: object, made_at: Line | None) -> None:
        self.loader, self.line = loader, stack.calling_line()
        self.made_at = made_at or self.line
        self.iterator: Callable[[], object] = weakref.ref(iterator)
        self.began_at = next(_clock)
        self.fetched_at = self.first_fetched_at = -1
        self.fetched = self.backwards = 0  # since the last optimizer step
        self.latest: object = None
        self.early: list[object] | None = []  # its batches until it is known to be an epoch; None for one not kept
        self.ran_out = False
        self._kept_bytes = 0

    def note(self, batch: object) -> None:
        self.fetched, self.fetched_at, self.latest = self.fetched + 1, next(_clock), batch
        if self.early is not None:
            self.first_fetched_at = self.first_fetched_at if self.early else self.fetched_at
            keeps = len(self.early) < MAX_KEPT_BATCHES and self._kept_bytes < MAX_KEPT_BYTES
            self.early.append(batch if keeps else None)
            self._kept_bytes += sum(map(_size, batches.leaves(batch).values())) if keeps else 0

    @property
    def is_over(self) -> bool:
        return self.ran_out or self.iterator() is None


class Passes:
    def __init__(self, census: Census, reseeding: Reseeding) -> None:
        self._census, self._reseeding = census, reseeding
        self.epoch: list[Pass] = []  # of the loaders that make up the latest epoch; the first one decides its end
        self.evaluated: weakref.WeakValueDictionary[int, Loader] = weakref.WeakValueDictionary()
        self.evaluated_at: Line | None = None  # where the first of those was made
        self.completed: set[int] = set()  # those whose remainder another pass has covered
        self._undecided: list[Pass] = []
        self._others: list[Pass] = []  # the latest that is no epoch
        self._alongside: weakref.WeakSet[Loader] = weakref.WeakSet()  # loaders that existed as the epoch began
        self._passed_over: Callable[[], object] = lambda: None  # the latest of those that trained in between

    def begin(self, loader: Loader, iterator: object) -> None:
        for earlier in self._all():
            if earlier.iterator() is iterator:  # persistent workers serve every pass through one iterator
                earlier.iterator = lambda: None
        new = Pass(loader, iterator, self._census.made_at.get(loader))
        self._undecided = [*(one for one in self._undecided if not one.is_over), new]
        del self._undecided[:-MAX_UNDECIDED]

    def _all(self) -> tuple[Pass, ...]:
        return (*self.epoch, *self._undecided, *self._others)

    def of(self, iterator: object) -> Pass | None:
        return next((one for one in self._all() if one.iterator() is iterator), None)

    def note_batch(self, fetching: Pass, batch: object) -> None:
        fetching.note(None if fetching in self._others else batch)
        if fetching.early is not None and (not torch.is_grad_enabled() or len(fetching.early) >= MAX_UNDELIVERED):
            self._rule_out(fetching)

    def note_end(self, ended: Pass) -> None:
        ended.ran_out = True
        if ended.early is not None and not ended.backwards:
            self._rule_out(ended)
        if ended in self._others and not ended.backwards and len(self.evaluated) < MAX_UNDECIDED:
            self.evaluated[id(ended.loader)], self.evaluated_at = ended.loader, self.evaluated_at or ended.made_at
            self._others = []
            self._note_a_remainder(ended.loader.dataset)

    def _note_a_remainder(self, dataset: object) -> None:
        """A loop may drop the end of a set to shard it evenly, and then evaluate that end by itself."""
        if isinstance(dataset, Subset):
            self.completed |= {key for key, loader in self.evaluated.items() if loader.dataset is dataset.dataset}

    def note_backward(self) -> None:
        for one in self._all():
            one.backwards += one.fetched > 0

    def _rule_out(self, other: Pass) -> None:
        self._undecided.remove(other)
        self._others, other.early, other.latest = [other], None, None

    def current(self) -> list[Pass]:
        """The passes that the step which is under way seems to draw on."""
        return self._successors() or self.epoch

    def _successors(self) -> list[Pass]:
        fed = [one for one in self._undecided if one.fetched and (one.ran_out or one.iterator() is not None)]
        if not fed:
            return []
        # A preview was fetched before the loop made its iterators.
        newest = max(one.began_at for one in fed)
        fed = sorted((one for one in fed if one.fetched_at > newest), key=lambda one: one.first_fetched_at)
        if self.epoch and not (running := self.epoch[0]).is_over:
            left = running.fetched_at < newest and fed[0].loader.dataset is running.loader.dataset
            return fed if left else []
        return fed

    def take_new_epoch(self) -> list[Pass]:
        """At an optimizer step: the passes of the epoch that it is the first step of, if it is."""
        found = [one for one in self._successors() if one.fetched <= one.backwards + PREFETCHED]
        self._undecided = [one for one in self._undecided if not one.fetched]
        if not found or self._reseeding.continues_an_epoch(found[0].loader):
            return []
        loader, before = found[0].loader, self._passed_over()
        # Tasks that take turns are not epochs of one another. A loader that comes twice in a row has taken over.
        other = bool(self.epoch) and loader.dataset is not self.epoch[0].loader.dataset
        if other and loader in self._alongside and loader is not before:
            self._passed_over = weakref.ref(loader)
            return []
        self._passed_over, self._alongside = lambda: None, weakref.WeakSet(self._census.all(DataLoader))
        return found


def _size(leaf: batches.Leaf) -> int:
    return leaf.numel() * leaf.element_size() if isinstance(leaf, torch.Tensor) else getattr(leaf, "nbytes", 0)
