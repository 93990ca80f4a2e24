"""Reading the epoch values of logged keys, with each rank's running sums from before their reduction."""

from collections.abc import Callable

from torch import Tensor

from lightning_ddp_guard.checks.metrics.judges.values import EpochValue, Source
from lightning_ddp_guard.core.events import EpochValueIsRead
from lightning_ddp_guard.core.logs import Logged, Logs
from lightning_ddp_guard.engine.observer import Participant


class EpochValues:
    def __init__(self, participant: Participant, wanted: Callable[[], bool]) -> None:
        """Sums are taken only while `wanted`, since each makes the host wait for the device."""
        assert participant.job.trainer is not None
        self.logs: Logs = participant.job.trainer.logs
        self._wanted = wanted
        self._sums: dict[str, tuple[float, float]] = {}
        participant.listen(EpochValueIsRead, self._note)

    def _note(self, read: EpochValueIsRead) -> None:
        if not read.item.is_object and self._wanted():
            self._sums[read.item.key] = read.item.local_sums()

    def items(self) -> list[Logged]:
        """The keys that have an epoch value meant to speak for all ranks."""
        shared = (item for item in self.logs.keys() if not (item.rank_zero_only or item.own_group))  # noqa: SIM118
        return [item for item in shared if item.on_epoch and item.epoch_value is not None]

    def read(self, item: Logged) -> EpochValue:
        names, value = (item.epoch_name, item.name), scalar(item.epoch_value)
        return EpochValue(names, source_of(item), item.synced, value, item.reduction, self._sums.get(item.key))


def scalar(value: object) -> float | None:
    return float(value) if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() else None


def source_of(item: Logged) -> Source:
    return "object" if item.metric is not None else "epoch" if "epoch" in item.hook else "step"
