"""The private state of torchmetrics objects."""

from torchmetrics import Metric

from lightning_ddp_guard.taps.patches import private


def updates(metric: Metric) -> int:
    return int(private(metric, "_update_count"))


def states(metric: Metric) -> dict[str, object]:
    return {name: getattr(metric, name) for name in private(metric, "_defaults")}


def was_computed(metric: Metric) -> bool:
    """Whether `compute` was called since the last update."""
    return private(metric, "_computed") is not None
