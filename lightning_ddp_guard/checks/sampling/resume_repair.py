"""Passes over the batches that a resumed epoch has trained on already."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from lightning_ddp_guard.checks.sampling import chain, order
from lightning_ddp_guard.checks.sampling.epoch_repair import restart
from lightning_ddp_guard.checks.sampling.judges.resume import ResumePlan, SkipBatches
from lightning_ddp_guard.checks.sampling.rules import ResumeReplaysData
from lightning_ddp_guard.checks.sampling.tracker import as_indices, first_batch_of_a_stream
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.taps import loaders
from lightning_ddp_guard.taps.forked import ask_a_copy
from lightning_ddp_guard.taps.loaders import IndexTaps, Loader

SECONDS_TO_DRAW = 10.0


class BatchesSkipped(events.Event):
    pass


class ResumeRepair(Repair):
    """It acts only where every loader is known to begin the epoch again, in the order that it had."""

    rules = (ResumeReplaysData,)
    among = "data"

    def apply(self) -> None:
        self._skipping = 0  # batches, until the first one is fetched
        self._indices, self._until_the_first_batch = IndexTaps(self.taps), self.taps.nested()
        self.listen(events.EpochStarts, self._epoch_starts, self._until_the_first_batch)
        self.listen(events.BatchFetched, self._batch_fetched, self._until_the_first_batch)

    def _batch_fetched(self, _: events.BatchFetched) -> None:
        self._skipping = 0
        self._until_the_first_batch.remove()

    def _epoch_starts(self, _: events.EpochStarts) -> None:
        job, live = self.job, self.job.training_loaders()
        self._skipping, done = 0, job.trainer.resumes_at_batch if job.trainer and job.resumed is not None else 0
        if not 0 < done < job.limits.batches_an_epoch or any(hasattr(loader, "load_state_dict") for loader in live):
            return
        if all(self.settings.repairs(ResumeReplaysData, f"train loader {index}") for index in range(len(live))):
            plan = self._plan(live) if self.rank == 0 else ResumePlan()  # the checkpoint knows rank 0's batches
            self.meet("resume", ResumePlan(done, plan.begins_again, plan.obstacle), wait=Wait.AS_THE_JOB_WOULD)

    def _plan(self, live: Sequence[object]) -> ResumePlan:
        saved = (self.job.resumed or {}).get("first_batches", [])
        firsts = [saved[index].get(str(self.job.epoch)) if index < len(saved) else None for index in range(len(live))]
        if all(map(_is_followed, live)):
            same = [self._draws_as_before(loader, first) for loader, first in zip(live, firsts)]
            changed = not all(same) and any(map(chain.always_starts_over, live))
            return ResumePlan(0, all(same), "the loader does not draw the order that it had" if changed else "")
        if any(map(_is_followed, live)) or not all(firsts):
            return ResumePlan()
        parts = self.job.split_by_loader(self.controls.peek_training_batch())
        return ResumePlan(begins_again=list(map(first_batch_of_a_stream, parts)) == firsts)

    def _draws_as_before(self, loader: object, first: str | None) -> bool:
        if first is None:  # a checkpoint without the guard's state
            return chain.always_starts_over(loader) and loaders.wrapped_sampler(loaders.sampler_of(loader)) is None
        assert loaders.is_indexed(loader)
        source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        drawn = ask_a_copy(lambda: [as_indices(next(iter(source))) or []], list[int], SECONDS_TO_DRAW)
        return [order.first_batch_digest(indices) for indices in drawn] == [first]

    def hear(self, message: Message | Memo) -> None:
        if not isinstance(message, SkipBatches):
            return
        live = self.job.training_loaders()
        if all(map(_is_followed, live)):
            self._skipping = message.count
            for loader in live:
                self._indices.follow(loader, self._draw)
            restart(live, self.controls)
        else:
            self.controls.skip_training_batches(message.count)
        self.publish(BatchesSkipped())

    def _draw(self, loader: Loader, source: Iterable[object]) -> Iterator[object]:
        # The shorter of several loaders has been going round.
        return itertools.islice(source, self._skipping % (loaders.length_of(source) or self._skipping + 1), None)


def _is_followed(loader: object) -> bool:
    return loaders.has_plain_iterator(loader) and loaders.is_indexed(loader)
