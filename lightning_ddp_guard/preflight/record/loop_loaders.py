"""The passes over a plain loop's loaders: recorded on the ranks, and joined in the one process."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.frameworks.loop import callers
from lightning_ddp_guard.preflight.record import loaders, variables
from lightning_ddp_guard.preflight.record.joining import LoaderReplay
from lightning_ddp_guard.preflight.record.recording import Recording
from lightning_ddp_guard.preflight.record.records import LoaderLog, Moment, ProcessRecord, RecordedBatch
from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.census import Census
from lightning_ddp_guard.taps.loaders import Loader, length_of
from lightning_ddp_guard.taps.patches import Call
from lightning_ddp_guard.taps.tap import Taps


class LoopLoaders:
    """Each pass is a log of its own, known in every process by its line and its number there."""

    def __init__(self, recording: Recording, taps: Taps, census: Census) -> None:
        self._recording, self._record, self._run = recording, recording.record, recording.spec.run
        self._census = census
        self._passes: Counter[Line | None] = Counter()
        self._open: list[LoaderLog] = []
        self._sizes: set[int] = set()  # that the script's variables have had
        self._after: Moment = "after training"
        self.latest: object = None
        self.fetched = 0
        taps.instead(DataLoader, "__iter__", self._iterate)
        taps.instead(DataLoader, "__len__", self._length)

    @property
    def moment(self) -> Moment:
        return "in a pass" if self._open else self._after

    def note_backward(self) -> None:
        self._after = "after training"
        for log in self._open:
            log.validates = False

    def _length(self, length: Call, loader: Loader) -> object:
        """The one process has as many batches as a rank, and a script may divide by that."""
        key = self._census.made_at.get(loader), length_of(loader.dataset)
        self._record.lengths[key] = own = cast(int, length(loader))
        joins = self._run.recorded and not self._run.split_training
        return self._run.recorded[0].lengths.get(key, own) if joins else own

    def _iterate(self, iterate: Call, loader: Loader) -> object:
        if self._recording.randomness.is_loading:  # a loader inside a loader or a dataset
            return iterate(loader)
        line = stack.calling_line()
        self._passes[line] += 1
        log = LoaderLog(None, True, [[]], (line, self._passes[line]))
        self._record.loaders.append(log)
        if self._run.recorded:
            theirs = [other for record in self._run.recorded for other in record.loaders if other.key == log.key]
            return self._counted(log, self._replayed(loader, theirs)) if theirs else iterate(loader)
        if callers.loads_for_all_ranks():
            self._record.inconclusive_reasons.append("Rank 0 loads for all ranks. Pass dispatch_batches=False.")
        recording = self._recording
        return self._counted(
            log, loaders.record_batches(loader, log.passes[0], recording.store, recording.randomness, iterate)
        )

    def _counted(self, log: LoaderLog, batches: Iterator[object]) -> Iterator[object]:
        self._open.append(log)
        try:
            for self.latest in batches:
                self.fetched += 1
                if self._recording.sampler is None:  # the first step may draw before it calls a model
                    self._recording.randomness.share(of_torch=False)
                yield self.latest
            self._after = "after an evaluation" if log.validates else self._after
        finally:
            self._open = [other for other in self._open if other is not log]
            if self._recording.sampler is None and not self._open:
                self._recording.randomness.stop_sharing()

    def _replayed(self, loader: Loader, logs: Sequence[LoaderLog]) -> Iterator[object]:
        run, evaluates, recording = self._run, logs[0].validates, self._recording
        shards = [log.passes[0] for log in logs]
        if run.only_rank is not None and (evaluates or not run.only_in_evaluation):
            shards = shards[run.only_rank :][:1] or shards[:1]
        elif evaluates and all(shard == shards[0] for shard in shards):  # every rank goes through the whole set
            shards = shards[:1]
        elif run.split_training:
            shards = [self._rank_after_rank(shards)]
        self._follow_the_batch_size([shard[0].size for shard in shards if shard])
        flags = ProcessRecord() if evaluates else self._record  # they are about the steps
        parts = [replace(logs[0], validates=False, passes=[shard]) for shard in shards]
        yield from LoaderReplay(loader, parts, run, recording.store, recording.randomness, flags).batches()

    def _rank_after_rank(self, shards: Sequence[Sequence[RecordedBatch]]) -> list[RecordedBatch]:
        """Within each step."""
        fetched = self._run.recorded[0].fetched
        window = max(
            next((after - before for before, after in itertools.pairwise(fetched) if after > before), fetched[0]), 1
        )
        starts = range(0, max(map(len, shards)), window)
        return [batch for start in starts for shard in shards for batch in shard[start : start + window]]

    def _follow_the_batch_size(self, sizes: Sequence[int]) -> None:
        """A step may use its configured batch size, which for one process is larger."""
        if len(sizes) > 1 and sizes[0] not in self._sizes:
            self._sizes |= {sizes[0], sum(sizes)}
            variables.rewrite(variables.BATCH_SIZE, sizes[0], sum(sizes), self._census.all(nn.Module))
