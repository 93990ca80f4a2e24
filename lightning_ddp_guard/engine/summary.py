"""The lines that a healthy run prints: one at the start and one at the end."""

import math
from collections.abc import Sequence

from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.engine import lengths
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.terminal import tally


class RunFacts(Frozen):
    batch_a_rank: int | None
    accumulation: int
    global_batch: int | None
    steps_an_epoch: float | None
    rates: list[float]
    data_parallel_ranks: int | None

    @classmethod
    def of(cls, job: Job, batch_sizes: Sequence[int]) -> "RunFacts":
        local, window, steps = sum(batch_sizes) or None, job.limits.accumulation, lengths.steps_an_epoch(job.limits)
        groups = [group for optimizer in job.optimizers for group in optimizer.param_groups]
        # As configured, since a warm-up has lowered the current ones.
        rates = [group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups]
        distinct = list(dict.fromkeys(float(rate) for rate in rates if rate is not None and 0 < rate < math.inf))
        shards = None if job.topology.why_unknown else len(job.topology.data)
        total = local and shards and local * shards * window
        return cls(local, window, total, steps if math.isfinite(steps) else None, distinct[:8], shards)

    def opening_line(self, world_size: int) -> str:
        parts = [plural(world_size, "rank")]
        if self.global_batch:
            window = f" x {self.accumulation} accumulated" if self.accumulation > 1 else ""
            shards = self.data_parallel_ranks or world_size
            ranks = plural(shards, "rank" if shards == world_size else "data-parallel rank")
            parts.append(f"global batch {self.global_batch:,} ({self.batch_a_rank} x {ranks}{window})")
        if self.steps_an_epoch:
            parts.append(f"{plural(self.steps_an_epoch, 'step')} an epoch")
        if self.rates:
            parts.append(f"learning rate {first_few([f'{rate:.3g}' for rate in self.rates])}")
        return ", ".join(parts)


def closing_line(report: Report, path: str | None) -> str:
    cost = report.sections["cost"]
    line = f"{tally(report)}; took {cost['guard_seconds']:.2f} s of {cost['run_seconds']:.1f} s"
    if cost["interval_stretched"]:
        line += f", with audits stretched to every {cost['interval']:,} batches"
    return f"{line}. Report: {path}" if path else f"{line}."
