"""Ends each epoch on all ranks together, with the shortest."""

import math

import torch

from lightning_ddp_guard.blocks.collectives import stack_from_ranks
from lightning_ddp_guard.checks.hangs.rules import UnevenBatches
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.events import BatchFetched, TrainingLoadersReady
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.engine.repair import Repair

MAX_COUNTED = 100


class EvenEpochs(Repair):
    rules = (UnevenBatches,)

    def apply(self) -> None:
        self._streams = self._told = False
        self.listen(TrainingLoadersReady, self._even_out, self.collective_taps)
        self.listen(BatchFetched, self._end_streams_together, self.collective_taps)

    def _everyones(self, number: int) -> list[int]:
        return stack_from_ranks(torch.tensor(number, device=self.job.device)).tolist()

    def _even_out(self, _: TrainingLoadersReady) -> None:
        length = self.job.limits.batches_an_epoch
        lengths = self._everyones(int(length) if math.isfinite(length) else -1)
        self._streams = min(lengths) < 0
        if not ranks.agree(lengths) and min(lengths) > 0:
            self.controls.shorten_epoch(min(lengths))
            self._tell([length - min(lengths) for length in lengths], min(lengths), capped=False)

    def _end_streams_together(self, _: BatchFetched) -> None:
        if not self._streams or ranks.agree(self._everyones(int(self.job.is_last_batch))):
            return
        if not self._told:
            left = self.taps.contain(self.controls.drain_epoch)(MAX_COUNTED) or 0
            self._tell(self._everyones(left), self.progress.batch + 2, capped=True)
        self.controls.end_epoch_after_this_batch()

    def _tell(self, left: list[int], batches: int, capped: bool) -> None:
        self._told = True
        more = " or more" if capped and max(left) >= MAX_COUNTED else ""
        self.announce(
            UnevenBatches.repair(
                "training batches",
                f"All ranks now end the epoch with the shortest, after {plural(batches, 'batch')}."
                f" That left {plural(sum(left), 'batch')}{more} unused.",
                ranks=ranks.evidence([f"{plural(count, 'batch')} left" for count in left]),
                fix="give every rank the same number of batches",
            )
        )
