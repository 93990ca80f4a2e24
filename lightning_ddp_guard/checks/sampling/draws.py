"""Watches which random generators the step and the loader draw from."""

from lightning_ddp_guard.checks.sampling.judges.randomness import Drawn, Draws
from lightning_ddp_guard.core import events
from lightning_ddp_guard.engine.observer import Observer
from lightning_ddp_guard.taps import loaders, randomness
from lightning_ddp_guard.taps.loaders import Loader
from lightning_ddp_guard.taps.patches import Call, replaced


class DrawWatcher:
    def __init__(self, observer: Observer) -> None:
        self._taps, self._progress, self._device = observer.taps, observer.progress, observer.job.device
        self._in_step: Drawn = None
        self._in_loader: Drawn = None
        self._at_batch_start: list[int] = []
        self._after_audit: tuple[int, list[int]] | None = None  # with the number of that batch
        self._in_workers: randomness.WatchedCollate | None = None
        observer.listen(events.WatchedBatchStarts, self._batch_starts)
        observer.listen(events.EvaluationStarts, self._forget)

    def follow(self, loader: object) -> None:
        if self._in_workers is not None or not loaders.has_plain_iterator(loader) or not loader.num_workers:
            return
        self._in_workers = collate = randomness.WatchedCollate(loader.collate_fn)
        wanted = id(loader)

        def make_iterator(make: Call, made_for: Loader) -> None:
            if id(made_for) == wanted and self._progress.count == 0:
                with replaced(made_for, "collate_fn", collate):
                    make(made_for)

        loaders.around_new_iterators(self._taps, make_iterator)

    def _batch_starts(self, _: events.WatchedBatchStarts) -> None:
        self._at_batch_start = randomness.digests(self._device)
        # The first fetch of an epoch also shuffles.
        if self._after_audit and self._after_audit[0] == self._progress.count - 1 and self._progress.batch > 0:
            self._in_loader = randomness.drawn_from(self._after_audit[1], self._at_batch_start)

    def _forget(self, _: events.EvaluationStarts) -> None:
        self._after_audit = None

    def record(self, after_batch: bool) -> Draws:
        if after_batch:
            self._after_audit = self._progress.count, randomness.digests(self._device)
            self._in_step = randomness.drawn_from(self._at_batch_start, self._after_audit[1])
        return Draws(
            self._in_step, self._in_workers.drawn() if self._in_workers else self._in_loader, bool(self._in_workers)
        )
