"""Compares the user's loader with the one that the framework makes of it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import cast

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from lightning_ddp_guard.checks.sampling import chain, places
from lightning_ddp_guard.checks.sampling.judges.layout import Override, PreparedLoaders
from lightning_ddp_guard.checks.sampling.rules import OverriddenSampler
from lightning_ddp_guard.core.events import LoaderPrepared, Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS, Context, Observer
from lightning_ddp_guard.taps import loaders
from lightning_ddp_guard.taps.forked import ask_a_copy
from lightning_ddp_guard.taps.loaders import Loader

MAX_LISTED = 200_000
SECONDS_TO_LIST = 1.5


class KeptSampler(Observer):
    rules = (OverriddenSampler,)
    no_evidence = "no DataLoader was prepared"
    stages = STAGES_WITH_METRICS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._overrides: list[Override] | None = None
        self._seen: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._counted_at = 0
        self.listen(LoaderPrepared, self._note)

    def _note(self, event: LoaderPrepared) -> None:
        if self._counted_at != self.progress.count:  # they are reloaded
            self._counted_at, self._counts = self.progress.count, Counter()
        kind = "train" if event.training else "test" if self.job.stage == "test" else "validation"
        name = f"{kind} loader {self._counts[kind]}"
        self._counts[kind] += 1
        if name not in self._seen and isinstance(event.given, DataLoader):
            self._seen.add(name)
            self._overrides = self._overrides or []
            if event.prepared is not event.given and loaders.is_sampled(event.given):
                self._overrides += self._compare(name, event.given, event.prepared, event.training)

    def observe(self, point: Point) -> Iterator[PreparedLoaders]:
        if point in (Point.DATA_READY, Point.EVALUATION_END):
            overrides, self._overrides, self._counts = self._overrides, None, Counter()
            yield from [] if overrides is None else [PreparedLoaders(overrides)]

    def locate(self, finding: Finding) -> Line | None:
        return places.of_loader(self.job, finding.subject, "batch_sampler", "sampler")

    def _compare(self, loader: str, given: Loader, prepared: object, training: bool) -> Iterator[Override]:
        before, after = loaders.declared_batch_size(given), loaders.declared_batch_size(prepared)
        sampler, injected = loaders.sampler_of(given), loaders.sampler_of(prepared)
        name, overfits = type(sampler).__name__, self.job.trainer and self.job.trainer.overfits
        if before and after and before != after:
            detail = f"the batch size fell from {before} to {after}"
            yield Override(loader, "batch", type(given.batch_sampler).__name__, detail)
        elif injected is sampler or not loaders.is_stock_shard(injected):
            return
        elif loaders.wrapped_sampler(injected) is sampler:
            if injected.shuffle and not type(sampler).__iter__.__module__.startswith("torch."):  # type: ignore[attr-defined]
                yield Override(loader, "wrapped", name, "the wrapper that shards it shuffles its indices")
        elif detail := self._other_samples(sampler, loaders.length_of(given.dataset) or 0):
            yield Override(loader, "samples", name, detail)
        elif _iterates_its_own_way(sampler):
            yield Override(loader, "order", name, "its own __iter__ is no longer used")
        elif training and not overfits and isinstance(sampler, SequentialSampler):
            yield Override(loader, "order", name, "training data is always shuffled")

    def _other_samples(self, sampler: object, size: int) -> str:
        if (length := loaders.length_of(sampler)) not in (None, size):
            return f"an epoch has {size:,} samples where it had {length:,}"
        if chain.draws_with_replacement(sampler):
            return "it no longer draws with replacement"
        if self.rank == 0 and size <= MAX_LISTED and _iterates_its_own_way(sampler):
            for drawn, distinct in ask_a_copy(lambda: _one_pass(sampler), tuple[int, int], SECONDS_TO_LIST):
                if not drawn == distinct == size:
                    return f"it yielded {distinct:,} different samples of the {size:,}"
        return ""


def _iterates_its_own_way(sampler: object) -> bool:
    return getattr(type(sampler), "__iter__", None) not in (RandomSampler.__iter__, SequentialSampler.__iter__)


def _one_pass(sampler: object) -> Iterator[tuple[int, int]]:
    drawn = [int(index) for index in itertools.islice(cast(Iterable[int], sampler), 2 * MAX_LISTED)]
    yield len(drawn), len(set(drawn))
