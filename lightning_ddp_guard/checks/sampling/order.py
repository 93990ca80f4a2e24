"""Follows the start of each epoch of one loader, and notes how it compares with the one before."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from torch.utils.data import BatchSampler, DataLoader

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.checks.sampling.chain import Counters
from lightning_ddp_guard.checks.sampling.judges.order import EpochOrder, Repeat, Resume
from lightning_ddp_guard.taps import loaders
from lightning_ddp_guard.taps.fingerprint import combine

BATCHES = 8
ITEMS = 256
FIRST_ITEMS = 16
KEPT_EPOCHS = 4  # the first ones and the latest ones, in a checkpoint


def first_batch_digest(items: Sequence[int]) -> str:
    """Empty for a batch that tells nothing. A checkpoint holds these, so they are part of its format."""
    return combine(items[:FIRST_ITEMS]) if len(items) == 1 or len(set(items[:FIRST_ITEMS])) > 1 else ""


class OrderTracker:
    def __init__(self, name: str, overfits: bool, saved: dict[str, str] | None) -> None:
        self._name, self._overfits, self._resumed = name, overfits, saved is not None
        self.history: dict[str, str] = dict(saved or {})  # the digest of each epoch's start
        self.first_batch = ""  # the digest of this epoch's, or of the first since the resume
        self.resumed_midway = False
        self.varies = False
        self.wants_more = False
        self.counters: Counters = {}  # as the sampler began to draw
        self._news = EpochOrder(name)
        self._last: tuple[int, str, Counters] | None = None
        self._surprise = 0.0

    def begin(self, loader: object, epoch: int) -> None:
        self._loader, self._epoch, self.wants_more = loader, epoch, True
        self._items: list[int] = []
        self._batches, self._by_index, self.first_batch = 0, False, ""

    def add(self, items: list[int], by_index: bool) -> None:
        self.first_batch = self.first_batch if self._batches else first_batch_digest(items)
        self._items += items
        self._batches, self._by_index = self._batches + 1, by_index
        if self._batches >= BATCHES or len(self._items) >= ITEMS:
            self.close()

    def take_news(self) -> EpochOrder:
        news, self._news = self._news, EpochOrder(self._name)
        return news

    def close(self) -> None:
        was_open, self.wants_more = self.wants_more, False
        if not was_open or len(set(self._items)) < 2:
            return
        digest, last = combine(self._items), self._last
        self._last = self._epoch, digest, self.counters
        if last is None and self.resumed_midway:  # this is no start of an epoch
            self._last, self._resumed, self.resumed_midway = None, False, False
            return
        if last is None and self._resumed and self._epoch and not self._overfits:
            self._news = replace(self._about_the_loader(), resume=self._resume(digest))
        elif last is not None and last[0] == self._epoch - 1:
            if digest != last[1]:
                self._news, self._surprise, self.varies = EpochOrder(self._name, changed=True), 0.0, True
            else:
                self._surprise += self._information()
                self._news = replace(self._about_the_loader(), repeat=self._repeat(last[2]))
        self.history[str(self._epoch)] = digest
        epochs = sorted(self.history, key=int)
        self.history = {epoch: self.history[epoch] for epoch in (*epochs[:KEPT_EPOCHS], *epochs[-KEPT_EPOCHS:])}

    def _about_the_loader(self) -> EpochOrder:
        loader, culprit = self._loader, chain.shuffler(self._loader)
        has_shuffler = culprit is not None
        if loaders.is_sampled(loader) and not has_shuffler:
            culprit = loaders.sampler_of(loader)
        elif not has_shuffler:
            culprit = loader.dataset if isinstance(loader, DataLoader) and not loaders.is_indexed(loader) else loader
        workers = bool(getattr(loader, "num_workers", 0))
        return EpochOrder(self._name, self._epoch, type(culprit).__name__, has_shuffler, self._by_index, workers)

    def _information(self) -> float:
        """Minus the log of the chance that a shuffle gives this start again."""
        batches = getattr(self._loader, "batch_sampler", None)
        if self._by_index and batches is not None and type(batches) is not BatchSampler:
            count = max(loaders.length_of(self._loader) or 0, self._batches)  # it may shuffle whole batches only
            return math.lgamma(count + 1) - math.lgamma(count - self._batches + 1)
        # Falls in the sequence, so that runs of neighbours count for nothing.
        firsts = list(dict.fromkeys(self._items))
        return math.lgamma(2 + sum(a > b for a, b in itertools.pairwise(firsts)))

    def _repeat(self, before: Counters) -> Repeat:
        loader, links, shuffler = self._loader, chain.links(self._loader), chain.shuffler(self._loader)
        held = {place: epoch for place, epoch in self.counters.items() if place < len(links)}
        moved = {id(links[place]) for place, epoch in held.items() if epoch != before.get(place)}
        counted = {id(links[place]) for place, epoch in held.items() if epoch is not None}
        deciding = [loaders.sampler_of(loader)] if self._by_index else links
        return Repeat(
            overfits=self._overfits,
            surprise=self._surprise,
            shuffler_epoch="moved" if id(shuffler) in moved else "stood" if id(shuffler) in counted else "",
            shuffler_takes_epoch=chain.takes_epoch(shuffler),
            stale_in_workers=bool(getattr(loader, "persistent_workers", False)) and not chain.shares_epoch(shuffler),
            dataset_moved=bool(moved - set(map(id, chain.links(loader, datasets=False)))),
            says_unshuffled=any(chain.shuffles(link) is False for link in deciding),
            has_shuffling_code=any(chain.shuffles(link) is None and chain.permutes(link) for link in links),
        )

    def _resume(self, digest: str) -> Resume:
        links, shuffler = chain.links(self._loader), chain.shuffler(self._loader)
        held = next((e for place, e in self.counters.items() if place < len(links) and links[place] is shuffler), None)
        earlier = {int(epoch): start for epoch, start in self.history.items() if int(epoch) < self._epoch}
        return Resume(held, digest, earlier, self._information())
