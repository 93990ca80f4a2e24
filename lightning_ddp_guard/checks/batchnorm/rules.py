from typing import TypedDict

from lightning_ddp_guard.checks.batchnorm.settings import BatchNormSettings
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import first_few, plural

FAMILY = "SyncBatchNormGuard"
CONVERT = "lightning_ddp_guard.SyncBatchNorm.convert_sync_batchnorm(model)"


class UnsyncedBatchnorm(Rule, family=FAMILY, repairable=True):
    """A BatchNorm layer in training mode sees one rank's samples alone.

    A warning below `min_batch_size` (16) samples a rank, a note otherwise, and an error with `require=True`.
    Small batches give noisy statistics, and the checkpoint keeps rank 0's. Layers in evaluation mode are
    fine, and so is MoCo's shuffled BatchNorm, which is recognised by a gather of the input ahead of a
    layer that runs without gradients. In a compiled model a layer's batch is taken to be the loader's.

    Fix: `Trainer(sync_batchnorm=True)` on GPUs. On CPUs, or with subclasses of BatchNorm, call
    `lightning_ddp_guard.SyncBatchNorm.convert_sync_batchnorm(model)`.

    The repair makes that conversion for the length of `fit`. Every rank must run every layer.
    """


class LossyBatchnormConversion(Rule, family=FAMILY, repairable=True):
    """`sync_batchnorm=True` would drop a subclass's `forward`.

    An error, before the conversion. torch replaces every BatchNorm with a plain `SyncBatchNorm`, so what
    a subclass adds is lost: the activation of timm's `BatchNormAct2d`, a condition, a frozen mode.

    Fix: leave the flag off and call `lightning_ddp_guard.SyncBatchNorm.convert_sync_batchnorm(model)`, which
    keeps each class's `forward`. The repair does that in place of Lightning's conversion.
    """


class Layers(TypedDict):
    """The unsynchronised layers that ran in training mode."""

    count: int
    small: list[str]  # the first few under the limit, or else the first few of all
    small_count: int
    samples: int  # the fewest that one of them saw
    shuffled: bool


def unsynced_batchnorm(seen: list[Layers], settings: BatchNormSettings, on_cpu: bool) -> Finding:
    worst = min((layers for layers in seen if layers["count"]), key=lambda layers: layers["samples"])
    small = worst["samples"] < settings.min_batch_size
    severity: Severity = "error" if settings.require else "warning" if small else "info"
    count = worst["small_count"] or worst["count"]
    return UnsyncedBatchnorm.finding(
        severity,
        worst["small"][0],
        f"BatchNorm takes its statistics from {plural(worst['samples'], 'sample')} of one rank, in"
        f" {plural(count, 'layer')}: {first_few(worst['small'])}{' and others' if count > 3 else ''}.",
        ranks=ranks.evidence([plural(layers["samples"], "sample") for layers in seen]),
        consequence="Statistics from so few samples are noisy, and the checkpoint keeps rank 0's alone."
        if small
        else "At this size that is commonly accepted.",
        fix=f"call {CONVERT}" if on_cpu else f"pass Trainer(sync_batchnorm=True), or call {CONVERT}",
    )


def lossy_conversion(names: list[str], kind: str) -> Finding:
    return LossyBatchnormConversion.finding(
        "error",
        names[0],
        f"sync_batchnorm=True is about to replace {plural(len(names), 'layer')} with a forward of their own"
        f" ({kind}) by plain SyncBatchNorm: {first_few(names)}.",
        consequence="Whatever that forward adds, such as an activation, silently disappears from the model.",
        fix=f"leave sync_batchnorm off and call {CONVERT}",
    )
