"""What follows from a job's limits, and the size of its batches."""

import math

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.job import Job, Limits
from lightning_ddp_guard.taps import batches, loaders


def steps_an_epoch(limits: Limits) -> float:
    finite = math.isfinite(limits.batches_an_epoch)
    return math.ceil(limits.batches_an_epoch / limits.accumulation) if finite else math.inf


def planned_steps(limits: Limits) -> float:
    """Infinite where it is not known."""
    epochs = math.inf if limits.max_epochs is None else max(limits.max_epochs, 1)
    return float(min(steps_an_epoch(limits) * epochs, math.inf if limits.max_steps is None else limits.max_steps))


def batches_until_step(limits: Limits, index: int) -> int:
    """How many batches follow this one before the optimizer steps, unless the data runs out."""
    return int(min(limits.accumulation - 1 - index % limits.accumulation, limits.batches_an_epoch - 1 - index))


def batch_sizes(job: Job, batch: object) -> list[int]:
    try:
        parts = job.split_by_loader(batch)
        declared = [loaders.declared_batch_size(loader) for loader in job.training_loaders()]
    except (Unavailable, TypeError):  # a transfer hook may have reshaped the batch
        parts, declared = [batch], [None]
    # A loader of single items may carry whole batches.
    sizes = [size if size and size > 1 else batches.leading_size(part) or size for part, size in zip(parts, declared)]
    return [size for size in sizes if size]
