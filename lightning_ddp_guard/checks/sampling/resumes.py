"""Keeps the first batch of an epoch for the checkpoint, and knows it again after a resume."""

from collections.abc import Iterator, Sequence

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.checks.sampling.judges.resume import FirstBatch
from lightning_ddp_guard.checks.sampling.resume_repair import BatchesSkipped
from lightning_ddp_guard.checks.sampling.tracker import Tracker
from lightning_ddp_guard.engine.observer import Observer


class Resumes:
    def __init__(self, observer: Observer) -> None:
        self._job, self._progress = observer.job, observer.progress
        self._trackers: Sequence[Tracker] = ()
        self._firsts: list[dict[str, str]] = []  # for each loader, by epoch
        self._epoch: int | None = None  # the one that the trackers follow, if they saw it begin
        self._skipped = False
        observer.listen(BatchesSkipped, self._note_skip)

    def _note_skip(self, _: BatchesSkipped) -> None:
        self._skipped = True

    def epoch_starts(self, trackers: Sequence[Tracker]) -> None:
        """Before they begin a new one."""
        job, first = self._job, self._progress.count == 0
        self._firsts = (
            [dict(saved) for saved in (job.resumed or {}).get("first_batches", [])] if first else self.first_batches()
        )
        done = job.trainer.resumes_at_batch if first and job.trainer and job.resumed is not None else 0
        self._trackers, self._epoch = trackers, None if done else job.epoch
        for tracker in trackers:
            tracker.order.resumed_midway = 0 < done < job.limits.batches_an_epoch

    def _saved(self, position: int) -> dict[str, str]:
        return self._firsts[position] if position < len(self._firsts) else {}

    def first_batches(self) -> list[dict[str, str]]:
        """Of this epoch, and of the first, which is how a stream that is made anew begins."""
        found = []
        for position, tracker in enumerate(self._trackers):
            known = self._saved(position)
            if self._epoch is not None and tracker.order.first_batch:
                known = {**({"0": known["0"]} if "0" in known else {}), str(self._epoch): tracker.order.first_batch}
            found.append(known)
        return found

    def records(self) -> Iterator[FirstBatch]:
        """After the fit's first batch."""
        job, number = self._job, self._progress.batch if self._progress.count == 1 else 0
        for position, tracker in enumerate(self._trackers):
            saved, starts_over = self._saved(position), not self._skipped and chain.always_starts_over(tracker.loader)
            starts_over |= not self._skipped and tracker.order.first_batch in saved.values()
            known = (
                starts_over or self._skipped or str(job.epoch) in saved or hasattr(tracker.loader, "load_state_dict")
            )
            resumed, batches = job.resumed is not None, job.limits.batches_an_epoch
            yield FirstBatch(tracker.name, resumed, job.epoch, number, batches, starts_over if known else None)
