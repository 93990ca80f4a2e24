"""One package a family. A family's `rules` module documents and judges; the others observe and repair."""

from lightning_ddp_guard.checks import batchnorm, divergence, hangs, loss, metrics, queues, sampling, scaling
from lightning_ddp_guard.runtime.check import Check

FAMILIES: dict[str, tuple[type[Check], ...]] = {
    "SamplerGuard": sampling.CHECKS,
    "MetricSyncGuard": metrics.CHECKS,
    "SyncBatchNormGuard": batchnorm.CHECKS,
    "QueueGuard": queues.CHECKS,
    "LRScalingGuard": scaling.CHECKS,
    "LossGuard": loss.CHECKS,
    "DivergenceGuard": divergence.CHECKS,
    "HangGuard": hangs.CHECKS,
}
