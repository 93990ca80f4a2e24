"""Ends each epoch on all ranks together, with the shortest."""

import math

import torch

from lightning_ddp_guard.blocks.collectives import stack_from_ranks
from lightning_ddp_guard.checks.hangs.rules import UnevenBatches
from lightning_ddp_guard.compat import loops
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.runtime.check import Check

MAX_COUNTED = 100


class EvenEpochs(Check):
    rules = (UnevenBatches,)
    is_repair = True

    def attach(self) -> None:
        self._streams = self._told = False
        loops.after_training_data_setup(self.run.trainer, self.run.patches, self.run.shielded(self, self._even_out))

    def _everyones(self, number: int) -> list[int]:
        mine = torch.tensor(number, device=self.run.trainer.strategy.root_device)
        return stack_from_ranks(mine).tolist()

    def _even_out(self) -> None:
        length = self.run.trainer.num_training_batches
        lengths = self._everyones(length if math.isfinite(length) else -1)
        self._streams = min(lengths) < 0
        if not self._streams and not ranks.agree(lengths) and min(lengths) > 0:
            loops.shorten_epoch(self.run.trainer, min(lengths))
            self._tell([length - min(lengths) for length in lengths], min(lengths), capped=False)

    def batch_fetched(self) -> None:
        trainer = self.run.trainer
        if not self._streams or ranks.agree(self._everyones(int(trainer.is_last_batch))):
            return
        if not self._told:
            left = loops.drain_epoch(trainer, MAX_COUNTED)
            self._tell(self._everyones(left), self.run.position.batch + 2, capped=True)
        loops.end_epoch_after_this_batch(trainer)

    def _tell(self, left: list[int], batches: int, capped: bool) -> None:
        self._told = True
        more = " or more" if capped and max(left) >= MAX_COUNTED else ""
        self.run.announce(
            UnevenBatches.repair(
                "training batches",
                f"All ranks now end the epoch with the shortest, after {plural(batches, 'batch')}."
                f" That left {plural(sum(left), 'batch')}{more} unused.",
                ranks=ranks.evidence([f"{plural(count, 'batch')} left" for count in left]),
                fix="give every rank the same number of batches",
            )
        )
