from collections.abc import Sequence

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
    layer that runs without gradients. A library's own layer is fine if it is seen to run a collective. In a
    compiled model a layer's batch is taken to be the loader's.

    Fix: `Trainer(sync_batchnorm=True)` on GPUs. On CPUs, or with subclasses of BatchNorm, call
    `lightning_ddp_guard.SyncBatchNorm.convert_sync_batchnorm(model)`.

    The repair synchronises the calls that all ranks make together in the training step, and leaves the layers
    themselves as they are. A call on some ranks only, such as a preview, keeps its own statistics.
    """


class LossyBatchnormConversion(Rule, family=FAMILY, repairable=True, needs_trainer=True):
    """`sync_batchnorm=True` would drop a subclass's `forward`.

    An error, before the conversion. torch replaces every BatchNorm with a plain `SyncBatchNorm`, so what
    a subclass adds is lost: the activation of timm's `BatchNormAct2d`, a condition, a frozen mode.

    Fix: leave the flag off and call `lightning_ddp_guard.SyncBatchNorm.convert_sync_batchnorm(model)`, which
    keeps each class's `forward`. The repair synchronises the layers as for `unsynced-batchnorm`, in place of
    Lightning's conversion.
    """


def unsynced_batchnorm(
    names: Sequence[str], count: int, fewest: int, samples: Sequence[int], settings: BatchNormSettings, fix: str
) -> Finding:
    small = fewest < settings.min_batch_size
    severity: Severity = "error" if settings.require else "warning" if small else "info"
    return UnsyncedBatchnorm.finding(
        severity,
        names[0],
        f"BatchNorm takes its statistics from {plural(fewest, 'sample')} of one rank, in"
        f" {plural(count, 'layer')}: {first_few(names, count=count)}.",
        ranks=ranks.evidence([plural(size, "sample") for size in samples]),
        consequence="Statistics from so few samples are noisy, and the checkpoint keeps rank 0's alone."
        if small
        else "At this size that is commonly accepted.",
        fix=fix,
    )


def lossy_conversion(names: Sequence[str], count: int, kind: str) -> Finding:
    return LossyBatchnormConversion.finding(
        "error",
        names[0],
        f"sync_batchnorm=True is about to replace {plural(count, 'layer')} with a forward of their own"
        f" ({kind}) by plain SyncBatchNorm: {first_few(names, count=count)}.",
        consequence="Whatever that forward adds, such as an activation, silently disappears from the model.",
        fix=f"leave sync_batchnorm off and call {CONVERT}",
    )
