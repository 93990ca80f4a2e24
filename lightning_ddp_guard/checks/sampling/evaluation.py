"""Watches what the loaders of an evaluation or a prediction deliver."""

from collections.abc import Iterator

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_ddp_guard.checks.sampling import places
from lightning_ddp_guard.checks.sampling.generation import Generation
from lightning_ddp_guard.checks.sampling.judges.evaluation import EvaluatedSamples, KeptSamples
from lightning_ddp_guard.checks.sampling.order import OrderTracker
from lightning_ddp_guard.checks.sampling.rules import DroppedSamples, DuplicatedData, SharedRandomness
from lightning_ddp_guard.checks.sampling.shape import Shape
from lightning_ddp_guard.checks.sampling.tracker import Tracker
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.engine.observer import ALL_STAGES, Context, Observer
from lightning_ddp_guard.taps import loaders

MAX_LOADERS = 8


class EvaluationData(Observer):
    """Samples are compared in a stage's first evaluation after the sanity check, and draws in every audited one."""

    rules = (DuplicatedData, DroppedSamples, SharedRandomness)
    no_evidence = "too few epochs or batches were delivered, or their samples cannot be read"
    stages = ALL_STAGES
    among = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trackers: dict[int, Tracker] = {}
        self._evaluations = 0
        self._first = self.taps.nested()
        self._generation = Generation(self)
        self.listen(events.EvaluationStarts, self._evaluation_starts)

    def _evaluation_starts(self, evaluation: events.EvaluationStarts) -> None:
        if self.job.phase == "sanity check" or not evaluation.audited:
            return
        self._evaluations += 1
        self._generation.watch(steps=self._evaluations == 1)
        if self._evaluations == 1:
            unsharded = (
                pair for pair in enumerate(self.job.evaluation_loaders()[:MAX_LOADERS]) if not _is_sharded(pair[1])
            )
            self._trackers = {index: self._tracker(index, loader) for index, loader in unsharded}
            if self._trackers:
                self.listen(events.EvaluationBatchDelivered, self._note, self._first)

    def _tracker(self, index: int, loader: object) -> Tracker:
        name = places.evaluation_loader(self.job, index)
        tracker = Tracker(name, self.world_size, OrderTracker(name, overfits=False, saved=None))
        tracker.shape = Shape(True, not loaders.is_indexed(loader), getattr(loader, "num_workers", 0))
        tracker.begin_epoch(loader, 0)
        return tracker

    def _note(self, delivered: events.EvaluationBatchDelivered) -> None:
        if (tracker := self._trackers.get(delivered.loader)) and not tracker.passes_over(None):
            tracker.note(delivered.batch, None, None)

    def observe(self, point: Point) -> Iterator[Record]:
        job = self.job
        if job.trainer is None and self.follows_evaluations(point):
            yield from self._kept_samples()
        if point not in (Point.FIRST_PREDICTIONS, Point.EVALUATION_END) or job.phase == "sanity check":
            return
        yield self._generation.record(ended=point is Point.EVALUATION_END)
        keys = job.trainer.logs.keys() if job.trainer and job.stage != "predict" and self._trackers else ()
        summed = any(item.synced and item.reduction == "sum" for item in keys)
        for tracker in self._trackers.values():
            if samples := tracker.samples(None):
                yield EvaluatedSamples(tracker.name, samples, job.stage, summed, self._generation.in_steps)
        if point is Point.EVALUATION_END and self._evaluations == 1:
            self._first.remove()
            self._trackers = {}
            yield from self._kept_samples()

    def _kept_samples(self) -> Iterator[KeptSamples]:
        job = self.job
        for index, (loader, limit) in enumerate(zip(job.evaluation_loaders(), job.evaluation_batch_limits())):
            yield from _kept(places.evaluation_loader(job, index), loader, limit)

    def locate(self, finding: Finding) -> Line | None:
        if finding.rule == SharedRandomness.id:
            return places.of_draws(self.job, finding.subject)
        return places.of_loader(self.job, finding.subject, "drop_last" if finding.rule == DroppedSamples.id else "")


def _is_sharded(loader: object) -> bool:
    """Equal samples on two ranks are then the dataset's own repeats."""
    sampler = loaders.sampler_of(loader)
    return loaders.is_sampled(loader) and isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1


def _kept(name: str, loader: object, limit: float) -> Iterator[KeptSamples]:
    """Of a whole pass through torch's own batching."""
    if not loaders.is_sampled(loader) or not isinstance(batches := loader.batch_sampler, BatchSampler):
        return
    sampler = loaders.sampler_of(loader)
    shard = sampler if isinstance(sampler, DistributedSampler) else None
    share, size = loaders.length_of(sampler), loaders.length_of(sampler if shard is None else shard.dataset)
    if type(batches).__len__ is BatchSampler.__len__ and share and size and limit >= len(batches):
        kept = share - share % batches.batch_size if batches.drop_last else share
        by_sampler = shard is not None and shard.drop_last and shard.total_size < size
        yield KeptSamples(name, kept, size, _is_sharded(loader), kept < share, by_sampler)
