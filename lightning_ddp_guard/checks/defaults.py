"""The arguments of a family for which no callback gives them: from `watch`, a variable or the project's file."""

from lightning_ddp_guard.checks.batchnorm.settings import BatchNormSettings
from lightning_ddp_guard.checks.queues.settings import QueueSettings
from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core import config, parsing


def _configured(name: str, otherwise: object = None) -> object:
    return found.value if (found := config.read().get(name)) else otherwise


def reference(rate: object = None, batch_size: object = None) -> Reference | None:
    if rate is None and isinstance(rate := _configured("reference_lr"), str):
        rate = parsing.items("reference_lr", rate)
    batch_size = _configured("reference_batch_size") if batch_size is None else batch_size
    if (rate is None) != (batch_size is None):
        missing = "reference_lr" if rate is None else "reference_batch_size"
        raise ValueError(f"{missing} is missing. Give both reference_lr and reference_batch_size, or neither.")
    return Reference.parse(rate, batch_size, _configured("rule", "auto"))


def by_family(given: Reference | None = None) -> dict[str, object]:
    usual = BatchNormSettings()
    return {
        "LRScalingGuard": given or reference(),
        "QueueGuard": QueueSettings.parse(_configured("queues")),
        "SyncBatchNormGuard": BatchNormSettings.parse(
            _configured("require", usual.require), _configured("min_batch_size", usual.min_batch_size)
        ),
    }
