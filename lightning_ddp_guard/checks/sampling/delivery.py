"""Watches what the training loaders deliver."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from lightning_ddp_guard.checks.sampling import chain, randomness, rules
from lightning_ddp_guard.checks.sampling.order import OrderTracker, Verdict
from lightning_ddp_guard.checks.sampling.overlap import LoaderJudge
from lightning_ddp_guard.checks.sampling.rules import (
    DroppedSamples,
    DuplicatedData,
    OverlappingShards,
    RepeatedEpochOrder,
    SharedRandomness,
)
from lightning_ddp_guard.checks.sampling.tracker import Tracker
from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.compat.patches import Patches
from lightning_ddp_guard.core.finding import SEVERITIES
from lightning_ddp_guard.runtime.check import BATCH, EPOCH_END, Check, Judgement, Passed


class Delivery(Check):
    rules = (RepeatedEpochOrder, DuplicatedData, OverlappingShards, DroppedSamples, SharedRandomness)
    no_evidence = "too few epochs or batches were delivered, or their samples cannot be read"
    needs_own_data = True

    def attach(self) -> None:
        run = self.run
        self._device = run.trainer.strategy.root_device
        self._taps = loaders.LoaderPatches(run.patches)
        self._trackers: list[Tracker] = []
        self._counters: dict[int, dict[int, int | None]] = {}  # by loader: its links' epochs when it last drew
        self._witness: randomness.WorkerWitness | None = None
        self._sent_at = 0
        self._described = False
        self._drawn: dict[str, list[int] | None] = {"training_step": None, "the loader": None}
        self._states: tuple[int, list[int]] | None = None  # after the audit of that batch
        self._at_batch_start: list[int] = []
        self._judges: list[LoaderJudge] = []  # on rank 0
        loaders.on_sampler_injection(run.trainer, run.patches, run.shielded(self, self._tap))
        loaders.before_transfer(run.trainer, run.patches, run.shielded(self, self._note_batch))

    def _order_for(self, position: int) -> OrderTracker:
        run, saved = self.run, None
        if run.resumed is not None:
            orders = run.resumed.get("epoch_orders", []) if run.rank == 0 else []  # a checkpoint holds rank 0's
            saved = orders[position] if position < len(orders) else {}
        return OrderTracker(run.world_size, bool(run.trainer.overfit_batches), saved)

    def _tap(self, given: Any, loader: Any, training: bool) -> None:
        if training and (patches := self._taps.fresh(loader)):
            if not loaders.is_stream(loader):
                loaders.tap_indices(loader, patches, partial(self._draw, loader))
            if loader.num_workers and self._witness is None:
                self._witness = randomness.WorkerWitness(loader.collate_fn)
                loaders.around_new_iterators(loader, patches, partial(self._with_witness, loader))

    def _with_witness(self, loader: Any, original: Callable[[], Any]) -> Any:
        with Patches() as briefly:
            if self.run.count == 0:
                briefly.set(loader, "collate_fn", self._witness)
            return original()

    def _draw(self, loader: Any, source: Iterable[Any]) -> Iterator[Any]:
        def noting(batches: Iterator[Any]) -> Iterator[Any]:
            self.run.shielded(self, self._note_draw)(loader)
            yield from batches

        return noting(iter(source))

    def _note_draw(self, loader: Any) -> None:
        self._counters[id(loader)] = chain.epoch_counters(loader)

    def epoch_starts(self) -> None:
        live = loaders.training_loaders(self.run.trainer)
        self._taps.keep_only(live)
        self._counters = {id(loader): self._counters[id(loader)] for loader in live if id(loader) in self._counters}
        while len(self._trackers) < len(live):
            self._trackers.append(Tracker(self.run.world_size, self._order_for(len(self._trackers))))
        del self._trackers[len(live) :]
        for tracker, loader in zip(self._trackers, live):
            tracker.begin_epoch(loader, self.run.trainer.current_epoch)

    def _note_batch(self, batch: Any) -> None:
        """The batch is read while it is still on the host, and before anything changes it in place."""
        trainer = self.run.trainer
        if not loaders.transfers_training_batch(trainer):
            return
        for position, tracker in enumerate(self._trackers):
            delivered = loaders.delivered_indices(trainer, position)
            if not tracker.passes_over(delivered):
                part = loaders.split_by_loader(trainer, batch)[position]
                tracker.note(part, delivered, self._counters.pop(id(tracker.loader), None))

    def batches_ended(self) -> None:
        for tracker in self._trackers:
            tracker.end_epoch()

    def watch(self, patches: Patches) -> None:
        run = self.run
        self._at_batch_start = randomness.digests(self._device)
        # The first fetch of an epoch also shuffles, and an evaluation may lie between two batches.
        if self._states and self._states[0] == run.count - 1 and run.position.batch > 0:
            self._drawn["the loader"] = randomness.drawn_from(self._states[1], self._at_batch_start)

    def evaluation_starts(self) -> None:
        self._states = None

    def save(self, state: dict[str, Any]) -> None:
        if self._trackers:
            state["epoch_orders"] = [tracker.order.history for tracker in self._trackers]

    def observe(self, point: str) -> dict[str, Any] | None:
        if point not in (BATCH, EPOCH_END) or not self.run.count:
            return None
        if point == BATCH:
            self._states = self.run.count, randomness.digests(self._device)
            self._drawn["training_step"] = randomness.drawn_from(self._at_batch_start, self._states[1])
        if self._witness is not None:
            self._drawn["the loader"] = self._witness.drawn.tolist()
        # Samples are sent ever more rarely within an epoch, at the same audits on every rank.
        due = point == EPOCH_END or self.run.count >= 2 * self._sent_at
        self._sent_at = self.run.count if due and point == BATCH else self._sent_at
        record = {
            "layouts": None if self._described else [tracker.layout() for tracker in self._trackers],
            "samples": [tracker.samples() if due else None for tracker in self._trackers],
            "orders": [tracker.order.take_verdict() for tracker in self._trackers],
            "drawn": self._drawn,
        }
        self._described = True
        return record

    def judge(self, point: str, records: list[dict[str, Any]]) -> Judgement:
        if all(record["layouts"] for record in records):
            columns = enumerate(zip(*(record["layouts"] for record in records)))
            self._judges = [LoaderJudge(f"train loader {index}", list(layouts)) for index, layouts in columns]
            for judge in self._judges:
                yield from judge.judge_layout()
                yield from [] if judge.layouts[0]["stream"] else [Passed(DroppedSamples)]
        shared = {place: randomness.is_shared([r["drawn"][place] for r in records]) for place in self._drawn}
        if places := [place for place, is_shared in shared.items() if is_shared]:
            yield rules.shared_randomness(places, len(records))
        elif shared["training_step"] is not None:
            yield Passed(SharedRandomness)
        for judge, seen in zip(self._judges, zip(*(record["samples"] for record in records))):
            if all(seen):
                yield from judge.judge_samples(list(seen), tags_count=shared["the loader"] is False)
                if all(len(set(zip(s["indices"], s["contents"]))) > 1 for s in seen):
                    yield from map(Passed, (DuplicatedData, OverlappingShards))
        for judge, verdicts in zip(self._judges, zip(*(record["orders"] for record in records))):
            yield from _judge_order(judge, verdicts)


def _judge_order(judge: LoaderJudge, verdicts: Sequence[Verdict | None]) -> Judgement:
    repeats = {rank: verdict for rank, verdict in enumerate(verdicts) if verdict and verdict["severity"]}
    if not repeats:
        yield from [Passed(RepeatedEpochOrder)] if all(verdicts) else []
        return
    worst = max(repeats.values(), key=lambda verdict: SEVERITIES.index(verdict["severity"]))
    if worst["replayed"] is not None:
        workers = bool(judge.layouts[0]["workers"])
        yield rules.replayed_on_resume(judge.name, worst["epoch"], worst["replayed"], worst["culprit"], workers)
    else:
        yield rules.repeated_order(
            worst["severity"], judge.name, worst["epoch"], worst["culprit"], worst["why"], list(repeats)
        )
