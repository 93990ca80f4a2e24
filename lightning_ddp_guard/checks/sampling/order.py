"""Follows the start of each epoch of one loader, and says when it repeats."""

import itertools
import math
from typing import Any, TypedDict

from torch.utils.data import BatchSampler

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.runtime.fingerprint import combine

BATCHES = 8
ITEMS = 256
CHANCE = 1e-5
KEPT_EPOCHS = 4  # the first ones and the latest ones, in a checkpoint


class Verdict(TypedDict):
    epoch: int
    severity: Any  # empty where the order changed
    why: str
    culprit: str
    replayed: int | None


class OrderTracker:
    def __init__(self, world_size: int, overfits: bool, saved: dict[str, str] | None) -> None:
        self._world_size, self._overfits = world_size, overfits
        self._resumed = saved is not None
        self.history: dict[str, str] = dict(saved or {})  # the digest of each epoch's start
        self.verdict: Verdict | None = None
        self.varies = False
        self._last: tuple[str, dict[int, int | None]] | None = None
        self._surprise = 0.0
        self._items: list[int] = []
        self._batches = 0
        self._counters: dict[int, int | None] = {}
        self._open = False

    def begin(self) -> None:
        self._items, self._batches, self._open = [], 0, True

    def note_counters(self, counters: dict[int, int | None]) -> None:
        self._counters = counters

    def take_verdict(self) -> Verdict | None:
        verdict, self.verdict = self.verdict, None
        return verdict

    def wants_more(self) -> bool:
        return self._open

    def add(self, items: list[int], loader: Any, epoch: int, by_index: bool) -> None:
        self._items += items
        self._batches += 1
        if self._batches >= BATCHES or len(self._items) >= ITEMS:
            self.close(loader, epoch, by_index)

    def close(self, loader: Any, epoch: int, by_index: bool) -> None:
        was_open, self._open = self._open, False
        if not was_open or len(set(self._items)) < 2:
            return
        digest, last = combine(self._items), self._last
        self._last = digest, self._counters
        shuffler = chain.shuffler(loader)
        culprit = (
            shuffler
            if shuffler is not None
            else (
                loader
                if not hasattr(loader, "dataset")
                else loader.dataset
                if loaders.is_stream(loader)
                else loaders.sampler_of(loader)
            )
        )
        verdict: Verdict = {
            "epoch": epoch,
            "severity": "",
            "why": "",
            "culprit": type(culprit).__name__,
            "replayed": None,
        }
        if last is None:
            replayed = self._replayed_epoch(loader, shuffler, digest, epoch, by_index) if self._resumed else None
            self.verdict = None if replayed is None else verdict | {"severity": "warning", "replayed": replayed}
        elif digest != last[0]:
            self.verdict, self._surprise, self.varies = verdict, 0.0, True
        else:
            self._surprise += self._information(loader, by_index)
            severity, why = self._judge_repeat(loader, shuffler, last[1], by_index)
            self.verdict = verdict | {"severity": severity, "why": why} if why else None
        self.history[str(epoch)] = digest
        epochs = sorted(self.history, key=int)
        self.history = {e: self.history[e] for e in (*epochs[:KEPT_EPOCHS], *epochs[-KEPT_EPOCHS:])}

    def _information(self, loader: Any, by_index: bool) -> float:
        """Minus the log of the chance that a shuffle gives this start again."""
        batches = getattr(loader, "batch_sampler", None)
        if by_index and batches is not None and type(batches) is not BatchSampler:  # it may shuffle whole batches only
            count = max(len(loader) if loaders.has_length(loader) else 0, self._batches)
            return math.lgamma(count + 1) - math.lgamma(count - self._batches + 1)
        # Falls in the sequence, so that runs of neighbours count for nothing.
        firsts = list(dict.fromkeys(self._items))
        return math.lgamma(2 + sum(a > b for a, b in itertools.pairwise(firsts)))

    def _is_beyond_chance(self, information: float) -> bool:
        return information > math.log(self._world_size / CHANCE)

    def _judge_repeat(
        self, loader: Any, shuffler: Any, before: dict[int, int | None], by_index: bool
    ) -> tuple[str, str]:
        links = chain.links(loader)
        moved = {id(links[i]) for i, epoch in self._counters.items() if i < len(links) and epoch != before.get(i)}
        counted = {id(links[i]) for i, epoch in self._counters.items() if i < len(links) and epoch is not None}
        sampling = {id(link) for link in chain.links(loader, datasets=False)}
        if self._overfits:
            return "info", "fixed"
        if shuffler is not None and id(shuffler) in counted - moved:
            return "error", "stale"
        if by_index and moved - sampling:
            return "", "moved"  # the dataset may map these indices to other samples each epoch
        if not self._is_beyond_chance(self._surprise):
            return ("info", "fixed") if shuffler is None else ("", "")
        if shuffler is None:
            seeded = any(chain.shuffles(link) is None and chain.permutes(link) for link in links)
            said_no = any(
                chain.shuffles(link) is False for link in links if link is loaders.sampler_of(loader) or not by_index
            )
            return ("warning", "unclear") if not said_no and (by_index or seeded) else ("info", "fixed")
        if id(shuffler) in moved and not by_index:
            if getattr(loader, "persistent_workers", False) and not chain.shares_epoch(shuffler):
                return "error", "workers"
            return "info", "fixed"  # a stream may shuffle a few whole shards only
        return "error", "stale" if chain.takes_epoch(shuffler) and id(shuffler) not in moved else "reseeded"

    def _replayed_epoch(self, loader: Any, shuffler: Any, digest: str, epoch: int, by_index: bool) -> int | None:
        if self._overfits or not epoch:
            return None
        links = chain.links(loader)
        held = next((e for i, e in self._counters.items() if i < len(links) and links[i] is shuffler), None)
        if by_index and held == 0:
            return 0
        earlier = {int(e): d for e, d in self.history.items() if int(e) < epoch}
        varied = len(set(earlier.values())) > 1 or (shuffler is not None and len(earlier) == 1)
        if varied and self._is_beyond_chance(self._information(loader, by_index)):
            return next((e for e, d in earlier.items() if d == digest), None)
        return None
