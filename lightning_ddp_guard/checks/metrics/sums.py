"""Each rank's running sums, taken before Lightning's reduction overwrites them."""

from typing import Any

from torch import Tensor

from lightning_ddp_guard.compat import results
from lightning_ddp_guard.compat.results import Logged
from lightning_ddp_guard.runtime.check import Check

MAX_KEYS = 512


class LocalSums:
    def __init__(self, check: Check) -> None:
        self._sums: dict[str, tuple[float, float]] = {}
        run = check.run
        for collection in results.all_collections(run.trainer):
            results.before_epoch_read(collection, run.patches, run.shield_of(check), self._note)

    def _note(self, item: Logged) -> None:
        if item.metric is None:
            self._sums[item.key] = item.local_sums()

    def of(self, item: Logged) -> tuple[float, float] | None:
        return self._sums.get(item.key)


def scalar(value: Any) -> float | None:
    return float(value) if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() else None


def epoch_items(trainer: Any) -> list[Logged]:
    """The keys that have an epoch value meant to speak for all ranks."""
    items = results.logged(results.collection(trainer))
    return [i for i in items if i.on_epoch and i.epoch_value is not None and not (i.rank_zero_only or i.own_group)]


def source_of(item: Logged) -> str:
    return "object" if item.metric is not None else "epoch" if "epoch" in item.hook else "step"
