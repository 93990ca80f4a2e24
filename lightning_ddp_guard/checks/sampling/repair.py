"""Repairs of the order, of the sharding's seed, and of randomness that ranks share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import xxhash

from lightning_ddp_guard.checks.sampling import chain, randomness
from lightning_ddp_guard.checks.sampling.randomness import OtherStream
from lightning_ddp_guard.checks.sampling.rules import (
    ONE_SEED,
    OverlappingShards,
    RepeatedEpochOrder,
    SharedRandomness,
)
from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.text import first_few
from lightning_ddp_guard.runtime.check import Check, Judgement, Tell


def _has_drawn_early(loader: Any) -> bool:
    """Whether Lightning's first iterator, made before any epoch is set, has fixed this loader's order."""
    eager = getattr(loader, "batch_sampler", None) is loaders.sampler_of(loader) or not hasattr(loader, "batch_sampler")
    return bool(getattr(loader, "num_workers", 0) or loaders.is_stream(loader) or eager or loader.batch_sampler is None)


def _restart(trainer: Any) -> None:
    live = loaders.training_loaders(trainer)
    if not any(hasattr(loader, "load_state_dict") for loader in live):  # those resume by themselves
        for loader in live:
            loaders.stop_workers(loader)
        loaders.restart_training_iterator(trainer)


class EpochRepair(Check):
    rules = (RepeatedEpochOrder,)
    is_repair = True

    def attach(self) -> None:
        self._left_at: dict[int, tuple[Any, int | None]] = {}  # each link, and its epoch at the last start

    def epoch_starts(self) -> None:
        trainer, first = self.run.trainer, self.run.count == 0
        epoch, before, self._left_at = trainer.current_epoch, self._left_at, {}
        restart = False
        for position, loader in enumerate(loaders.training_loaders(trainer)):
            name = f"train loader {position}"
            if trainer.overfit_batches or not self.considers(RepeatedEpochOrder, name):
                continue
            links = [link for link in chain.links(loader) if chain.takes_epoch(link)]
            told = [link for link in links if epoch and self._advance(link, epoch, before)]
            sampling = set(map(id, chain.links(loader, datasets=False))) if not loaders.is_stream(loader) else set()
            stale = [
                link
                for link in links
                if id(link) not in sampling
                and not chain.shares_epoch(link)
                and getattr(loader, "persistent_workers", False)
            ]
            if stale and epoch and not first:
                loaders.stop_workers(loader)
            shuffler = chain.shuffler(loader)
            late = first and epoch and shuffler is not None and chain.takes_epoch(shuffler) and _has_drawn_early(loader)
            restart |= bool(late or (first and told))
            self._left_at |= {id(link): (link, chain.epoch_of(link)) for link in links}
            if (
                changed := [link for link in told if chain.shuffles(link)]
                or (stale if epoch else [])
                or ([shuffler] if late else [])
            ):
                names = first_few(list(dict.fromkeys(type(link).__name__ for link in changed)))
                message = (
                    f"Each epoch now reaches {names} before its order is drawn, in workers and after a resume too."
                )
                fix = "call set_epoch(self.current_epoch) on it in on_train_epoch_start"
                self.run.announce(RepeatedEpochOrder.repair(name, message, fix=fix))
        if restart:
            _restart(trainer)

    def _advance(self, link: Any, epoch: int, before: dict[int, tuple[Any, int | None]]) -> bool:
        """Tell a link the epoch, unless something else is doing that. True where this changed it."""
        held = chain.epoch_of(link)
        if held is not None and (held == epoch or held != before.get(id(link), (link, 0))[1]):
            return False
        state = _plain_state(link)
        link.set_epoch(epoch)
        return _plain_state(link) != state or held != chain.epoch_of(link)


def _plain_state(link: Any) -> list[Any]:
    values = getattr(link, "__dict__", {}).values()
    return [value if isinstance(value, int | float | str) else id(value) for value in values]


class StreamRepair(Check):
    """Keeps samplers on one random stream for all ranks and, where asked, everything else on one each."""

    rules = (OverlappingShards, SharedRandomness)
    is_repair = True
    needs_own_data = True

    def attach(self) -> None:
        run = self.run
        self._device = run.trainer.strategy.root_device
        self._shared: OtherStream | None = None
        self._separated = False
        self._first_fetch = ExitStack()
        self._taps = loaders.LoaderPatches(run.patches)
        loaders.on_sampler_injection(run.trainer, run.patches, run.shielded(self, self._tap))
        loaders.around_data_setup(run.trainer, run.patches, self._on_shared_stream)
        run.patches.defer(self._rejoin)

    def _tap(self, given: Any, loader: Any, training: bool) -> None:
        if training and not loaders.is_stream(loader) and (patches := self._taps.fresh(loader)):
            wraps = loaders.wrapped_sampler(loaders.sampler_of(loader)) is not None
            loaders.tap_indices(loader, patches, partial(self._draw, wraps))

    def _draw(self, wraps: bool, source: Iterable[Any]) -> Iterator[Any]:
        def stream() -> Any:
            return self._shared if self._shared and (self._separated or wraps) else ExitStack()

        def drawing(batches: Iterator[Any]) -> Iterator[Any]:
            done = object()
            while True:
                with stream():
                    indices = next(batches, done)
                if indices is done:
                    return
                yield indices

        with stream():
            return drawing(iter(source))

    def _on_shared_stream(self, original: Callable[[], None]) -> None:
        with self._shared if self._shared and self._separated else ExitStack():
            original()

    def epoch_starts(self) -> None:
        run = self.run
        live = loaders.training_loaders(run.trainer)
        self._taps.keep_only(live)
        wrapped = [loaders.wrapped_sampler(loaders.sampler_of(loader)) for loader in live]
        record = {
            "seeds": [[s.seed if s.shuffle else None for s in chain.shard_samplers(a, run.world_size)] for a in live],
            "permutes": [place for place, sampler in enumerate(wrapped) if self._permutes(sampler, live[place])],
            "generators": [_generator_digest(sampler) for sampler in wrapped],
            "states": randomness.digests(self._device),
            "seed": torch.initial_seed(),
        }
        run.meet(self, "random-streams", record)
        if self._separated and self._shared and any(map(loaders.is_stream, live)):
            self._first_fetch.enter_context(self._shared)  # a stream may shuffle with it before it shards

    def batch_fetched(self) -> None:
        self._first_fetch.close()

    def _permutes(self, sampler: Any, loader: Any) -> bool:
        """Whether a wrapped sampler picks without replacement from what all ranks hold."""
        if sampler is None or chain.draws_with_replacement(sampler) or hasattr(sampler, "rank"):
            return False
        return chain.uses_random_numbers(sampler)

    def judge(self, point: str, records: list[dict[str, Any]]) -> Judgement:
        first, told = records[0], dict[str, Any]()
        same_state = [ranks.agree(column) for column in zip(*(record["states"] for record in records))]
        if self.repairs(OverlappingShards):
            for place, seeds in enumerate(zip(*(record["seeds"] for record in records))):
                name = f"train loader {place}"
                if not self.considers(OverlappingShards, name):
                    continue
                if not ranks.agree(seeds):
                    told["seeds"] = first["seeds"]
                    yield OverlappingShards.repair(name, "Every rank's sampler now has rank 0's seed.", fix=ONE_SEED)
                own = first["generators"][place] is not None
                apart = (
                    not ranks.agree(r["generators"][place] for r in records)
                    if own
                    else not same_state[2] and not self._shared
                )
                if apart and all(place in record["permutes"] for record in records):
                    told["stream"] = first["seed"] + self.run.trainer.current_epoch
                    message = "The wrapped sampler now draws from one random stream on all ranks."
                    yield OverlappingShards.repair(
                        name, message, fix="shuffle with a generator seeded by the epoch alone"
                    )
        if self.repairs(SharedRandomness) and not self._separated and self.run.count == 0 and same_state[2]:
            told["separate"] = first["seed"]
            message = (
                "Each rank now has a reproducible random stream of its own. Samplers and splits keep the shared one."
            )
            yield SharedRandomness.repair(
                "training_step", message, fix="call torch.manual_seed(seed + rank) in on_train_start"
            )
        if told:
            yield Tell(told)

    def hear(self, told: dict[str, Any]) -> None:
        run = self.run
        live = loaders.training_loaders(run.trainer)
        for loader, seeds in zip(live, told.get("seeds", ())):
            for sampler, seed in zip(chain.shard_samplers(loader, run.world_size), seeds):
                sampler.seed = sampler.seed if seed is None else seed
        if "stream" in told:
            self._shared = self._shared or OtherStream.seeded(told["stream"] % 2**63, self._device)
            for loader in live:
                generator = getattr(loaders.wrapped_sampler(loaders.sampler_of(loader)), "generator", None)
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(told["stream"] % 2**63)
        if "separate" in told:
            self._shared, self._separated = OtherStream(randomness.states(self._device), self._device), True
            own = xxhash.xxh3_64_intdigest(f"{told['separate']} {run.rank} {run.trainer.global_step}".encode())
            randomness.seed_all(own >> 1, self._device)
        if run.count == 0 and any(_has_drawn_early(loader) and not loaders.is_stream(loader) for loader in live):
            _restart(run.trainer)

    def _rejoin(self) -> None:
        """What follows the fit, such as a split for testing, finds the ranks in step again."""
        self._first_fetch.close()
        if self._separated and self._shared:
            self._shared.__enter__()


def _generator_digest(sampler: Any) -> int | None:
    generator = getattr(sampler, "generator", None)
    return (
        xxhash.xxh32_intdigest(generator.get_state().numpy().tobytes())
        if isinstance(generator, torch.Generator)
        else None
    )
