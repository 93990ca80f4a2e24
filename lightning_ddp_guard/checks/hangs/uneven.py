"""Compares the ranks' numbers of training batches."""

import math
from collections.abc import Iterable
from typing import Any

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.rules import UnevenBatches
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.runtime.check import DATA_READY, Alarm, Check, Judgement, Passed
from lightning_ddp_guard.runtime.pulse import Pulse

LAST_BATCH = "last-batch"
OUT_OF_BATCHES = "out-of-batches"


class EvenBatches(Check):
    """A rank whose epoch ends waits in a round, before its collectives can pair with the wrong ones."""

    rules = (UnevenBatches,)
    no_evidence = "no epoch ended"

    def observe(self, point: str) -> float | None:
        return self.run.trainer.num_training_batches if point == DATA_READY else None

    def batch_starts(self, batch: Any) -> None:
        if self.run.position.training[2] and math.isinf(self.run.trainer.num_training_batches):
            self.run.meet(self, LAST_BATCH, True)

    def batches_ended(self) -> None:
        if not self.run.trainer.is_last_batch:  # a length that was wrong, an early stop, or `return -1`
            self.run.meet(self, OUT_OF_BATCHES, True, closing=True)

    def judge(self, point: str, records: list[Any]) -> Judgement:
        if point != DATA_READY:
            yield Passed(UnevenBatches)
        elif all(map(math.isfinite, records)):
            trainer = self.run.trainer
            needed = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
            ends_first = trainer.max_steps >= 0 and needed < min(records) and self.run.module.automatic_optimization
            if ranks.agree(records) or ends_first:
                yield Passed(UnevenBatches)
            else:
                message = f"The ranks' training loaders have from {min(records):,} to {max(records):,} batches."
                yield rules.uneven_batches(message, [plural(length, "batch") for length in records])

    def triage(self, pulses: dict[int, Pulse]) -> Iterable[Alarm]:
        leaving = any(pulse.get("error") or pulse.get("sigterm") for pulse in pulses.values())
        finding = None if leaving else rules.ran_out(pulses)
        return [Alarm(finding)] if finding else []
