"""Keeps samplers on one random stream for all ranks and, where asked, everything else on one each."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
import xxhash

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.checks.sampling.epoch_repair import has_drawn_early, restart
from lightning_ddp_guard.checks.sampling.judges.randomness import (
    RandomStreams,
    SamplerSeeds,
    SeparateStreams,
    ShareSamplerStream,
    UseSeeds,
)
from lightning_ddp_guard.checks.sampling.rules import OverlappingShards, SharedRandomness
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.taps import loaders, randomness
from lightning_ddp_guard.taps.loaders import IndexTaps, Loader
from lightning_ddp_guard.taps.randomness import OtherStream


class RandomStreamRepair(Repair):
    rules = (OverlappingShards, SharedRandomness)
    among = "data"

    def apply(self) -> None:
        self._shared: OtherStream | None = None
        self._separated = self._changed = self._permutes = False
        self._new_loaders = True
        self._building, self._first_fetch = ExitStack(), ExitStack()
        self._indices = IndexTaps(self.taps)
        self.taps.defer(self._rejoin)
        self.listen(events.LoaderPrepared, self._follow)
        self.listen(events.EpochStarts, self._epoch_starts)
        if self.settings.repairs(SharedRandomness):
            self.listen(events.LoadersAreBuilt, self._build_on_the_shared_stream)
            self.listen(events.BatchFetched, lambda _: self._first_fetch.close())

    def _follow(self, event: events.LoaderPrepared) -> None:
        if event.training:
            self._new_loaders = True
            self._indices.follow(event.prepared, self._draw)

    def _draw(self, loader: Loader, source: Iterable[object]) -> Iterator[object]:
        wraps, done = _wrapped(loader) is not None, object()

        def stream() -> AbstractContextManager[None]:
            return self._shared if self._shared and (self._separated or wraps) else nullcontext()

        def draw_next(batches: Iterator[object]) -> object:
            with stream():
                return next(batches, done)

        def drawing(batches: Iterator[object]) -> Iterator[object]:
            while (indices := draw_next(batches)) is not done:
                yield indices

        with stream():
            return drawing(iter(source))

    def _build_on_the_shared_stream(self, event: events.LoadersAreBuilt) -> None:
        if event.done:
            self._building.close()
        elif self._shared and self._separated:
            self._building.enter_context(self._shared)

    def _epoch_starts(self, _: events.EpochStarts) -> None:
        live, first = self.job.training_loaders(), self.progress.count == 0
        self._indices.keep_only(live)
        if self._new_loaders or self._permutes:
            seeds = [self._seeds_of(loader) for loader in live]
            self._new_loaders, self._permutes, self._changed = False, any(s.permutes for s in seeds), False
            state = _digest(torch.default_generator) or 0
            record = RandomStreams(seeds, state, torch.initial_seed(), self.job.epoch, first, self._shared is not None)
            self.meet("random-streams", record, wait=Wait.AS_THE_JOB_WOULD if first else Wait.WHILE_THEY_WORK)
            if first and self._changed and any(loaders.is_indexed(each) and has_drawn_early(each) for each in live):
                restart(live, self.controls)
        if self._separated and self._shared and not all(map(loaders.is_indexed, live)):
            self._first_fetch.enter_context(self._shared)  # a stream may shuffle with it before it shards

    def _seeds_of(self, loader: object) -> SamplerSeeds:
        seeds = [shard.seed if shard.shuffle else None for shard in chain.shard_samplers(loader, self.world_size)]
        sampler = _wrapped(loader)
        picks_from_all = not (sampler is None or chain.draws_with_replacement(sampler) or hasattr(sampler, "rank"))
        generator = chain.attributes_of(sampler).get("generator")
        return SamplerSeeds(seeds, picks_from_all and chain.uses_random_numbers(sampler), _digest(generator))

    def hear(self, message: Message | Memo) -> None:
        live, device, self._changed = self.job.training_loaders(), self.job.device, True
        if isinstance(message, UseSeeds):
            for shard, seed in zip(chain.shard_samplers(live[message.loader], self.world_size), message.seeds):
                shard.seed = shard.seed if seed is None else seed
        elif isinstance(message, ShareSamplerStream):
            self._shared = self._shared or OtherStream.seeded(message.seed, device)
            for loader in live:
                if isinstance(generator := chain.attributes_of(_wrapped(loader)).get("generator"), torch.Generator):
                    generator.manual_seed(message.seed)
        elif isinstance(message, SeparateStreams) and not self._separated:
            self._shared, self._separated = OtherStream(randomness.states(device), device), True
            own = xxhash.xxh3_64_intdigest(f"{message.seed} {self.rank} {self.job.step}".encode())
            randomness.seed_all(own >> 1, device)

    def _rejoin(self) -> None:
        """What follows the fit, such as a split for testing, finds the ranks in step again."""
        self._building.close()
        self._first_fetch.close()
        if self._separated and self._shared:
            self._shared.__enter__()
        self._shared = None


def _wrapped(loader: object) -> object:
    return loaders.wrapped_sampler(loaders.sampler_of(loader))


def _digest(generator: object) -> int | None:
    if not isinstance(generator, torch.Generator):
        return None
    return xxhash.xxh32_intdigest(generator.get_state().numpy().tobytes())
