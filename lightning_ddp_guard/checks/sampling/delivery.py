"""Watches what the training loaders deliver, and which random numbers are drawn on the way."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lightning_ddp_guard.checks.sampling import chain, places
from lightning_ddp_guard.checks.sampling.chain import Counters
from lightning_ddp_guard.checks.sampling.draws import DrawWatcher
from lightning_ddp_guard.checks.sampling.judges.layout import SampledItems, ShowItems
from lightning_ddp_guard.checks.sampling.judges.samples import LoaderPast
from lightning_ddp_guard.checks.sampling.order import OrderTracker
from lightning_ddp_guard.checks.sampling.resumes import Resumes
from lightning_ddp_guard.checks.sampling.rules import (
    DroppedSamples,
    DuplicatedData,
    OverlappingShards,
    RepeatedEpochOrder,
    ResumeReplaysData,
    SharedRandomness,
)
from lightning_ddp_guard.checks.sampling.tracker import Tracker
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message, Record
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import loaders
from lightning_ddp_guard.taps.loaders import IndexTaps, Loader


class Delivery(Observer):
    """An epoch is followed if it is audited, or comes right after one that is."""

    rules = (RepeatedEpochOrder, DuplicatedData, OverlappingShards, DroppedSamples, SharedRandomness, ResumeReplaysData)
    no_evidence = "too few epochs or batches were delivered, or their samples cannot be read"
    among = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._indices, self._epoch_taps = IndexTaps(self.taps), self.taps.nested()
        self._note_draw = self.taps.contain(self._note_counters)
        self._trackers: list[Tracker] = []
        self._counters: dict[int, Counters] = {}  # by loader, as of when it began to draw
        self._following, self._last_was_audited = True, False
        self._sent_at = 0
        self._injected = False  # the framework has given a training loader its sampler
        self._resumes = Resumes(self)
        self._draws = DrawWatcher(self)
        self.listen(events.LoaderPrepared, self._follow)
        self.listen(events.EpochStarts, self._epoch_starts)
        self.listen(events.BatchesEnded, self._batches_ended)
        self.listen(events.StateIsSaved, self._save)

    def _follow(self, event: events.LoaderPrepared) -> None:
        if event.training:
            self._injected |= loaders.sampler_of(event.given) is not loaders.sampler_of(event.prepared)
            self._indices.follow(event.prepared, self._draw)
            self._draws.follow(event.prepared)

    def _draw(self, loader: Loader, source: Iterable[object]) -> Iterator[object]:
        def noting(batches: Iterator[object]) -> Iterator[object]:
            self._note_draw(loader)
            yield from batches

        return noting(iter(source))

    def _note_counters(self, loader: Loader) -> None:
        if self._following:
            self._counters[id(loader)] = chain.epoch_counters(loader)

    def _epoch_starts(self, epoch: events.EpochStarts) -> None:
        live = self.job.training_loaders()
        self._indices.keep_only(live)
        self._epoch_taps.remove()
        self._following, self._last_was_audited = epoch.audited or self._last_was_audited, epoch.audited
        if not self._following:
            return
        self._counters = {id(loader): self._counters[id(loader)] for loader in live if id(loader) in self._counters}
        self._trackers = [*self._trackers[: len(live)], *map(self._new_tracker, range(len(self._trackers), len(live)))]
        self._resumes.epoch_starts(self._trackers)
        for tracker, loader in zip(self._trackers, live):
            tracker.begin_epoch(loader, self.job.epoch)
        self.listen(events.BatchDelivered, self._note_batch, self._epoch_taps)

    def _new_tracker(self, position: int) -> Tracker:
        name, resumed, trainer, saved = f"train loader {position}", self.job.resumed, self.job.trainer, None
        if resumed is not None:
            orders = resumed.get("epoch_orders", []) if self.rank == 0 else []  # a checkpoint holds rank 0's
            saved = orders[position] if position < len(orders) else {}
        return Tracker(name, self.world_size, OrderTracker(name, bool(trainer and trainer.overfits), saved))

    def _note_batch(self, event: events.BatchDelivered) -> None:
        iterators = self.job.training_iterators()
        for position, tracker in enumerate(self._trackers):
            if event.loader not in (None, position):
                continue
            delivered = loaders.delivered_indices(iterators[position]) if position < len(iterators) else None
            if not tracker.passes_over(delivered):
                part = self.job.split_by_loader(event.batch)[position] if event.loader is None else event.batch
                tracker.note(part, delivered, self._counters.pop(id(tracker.loader), None))

    def _batches_ended(self, _: events.BatchesEnded) -> None:
        for tracker in self._trackers:
            tracker.order.close()

    def _save(self, event: events.StateIsSaved) -> None:
        if self._trackers:
            event.state["epoch_orders"] = [tracker.order.history for tracker in self._trackers]
            event.state["first_batches"] = self._resumes.first_batches()

    def observe(self, point: Point) -> Iterator[Record]:
        count = self.progress.count
        if point not in (Point.BATCH, Point.EPOCH_END) or not count:
            return
        draws = self._draws.record(after_batch=point is Point.BATCH)
        yield draws
        if not self._trackers:  # a plain loop's epoch is known only at its first step
            return
        if not self._sent_at and self.job.trainer:
            yield from self._resumes.records()
        # Samples are sent ever more rarely within an epoch, at the same audits on every rank.
        due = point is Point.EPOCH_END or count >= 2 * self._sent_at
        for tracker in self._trackers:
            if not self._sent_at:
                yield tracker.describe(own_sampler=not self._injected)
            if due and (samples := tracker.samples(draws.loader)):
                yield samples
            news = tracker.order.take_news()
            stands = self.rank == 0 and news.repeat is not None and news.repeat.shuffler_takes_epoch
            yield replace(news, set_at=places.of_set_epoch(self.job)) if stands else news
        self._sent_at = count if due and (point is Point.BATCH or not self._sent_at) else self._sent_at

    def locate(self, finding: Finding) -> Line | None:
        if finding.rule == ResumeReplaysData.id:
            return self.job.line_of("loop")
        if finding.subject == self.job.words.step:
            return places.of_draws(self.job, finding.subject) or self.job.line_of("step")
        if finding.rule == SharedRandomness.id:
            return self.job.line_of("training loaders")
        return places.of_order(self.job, finding.subject, by_shuffler=finding.rule == RepeatedEpochOrder.id)

    def hear(self, message: Message | Memo) -> Iterator[Record]:
        for tracker in self._trackers:
            if isinstance(message, LoaderPast) and message.loader == tracker.name:
                tracker.past = message
            elif isinstance(message, ShowItems) and message.loader == tracker.name and tracker.members:
                ids = tracker.members.ids.tolist() if self.rank in message.asked else []
                yield SampledItems(tracker.name, tracker.shape, tracker.members.named, ids)
