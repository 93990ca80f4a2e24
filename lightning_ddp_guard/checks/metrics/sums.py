"""Reading the epoch values of logged keys, with each rank's running sums from before their reduction."""

from collections.abc import Callable

from torch import Tensor

from lightning_ddp_guard.checks.metrics import origins
from lightning_ddp_guard.checks.metrics.judges.values import EpochValue, Nature, Source
from lightning_ddp_guard.core.events import EpochValueIsRead
from lightning_ddp_guard.core.logs import Logged, Logs
from lightning_ddp_guard.engine.observer import Participant


class EpochValues:
    def __init__(self, participant: Participant, wanted: Callable[[Logged], bool]) -> None:
        """Sums are taken only while `wanted`, since each makes the host wait for the device."""
        assert participant.job.trainer is not None
        self.logs: Logs = participant.job.trainer.logs
        self._job, self._wanted = participant.job, wanted
        self._natures: dict[str, Nature] = {}
        self._sums: dict[str, tuple[float, float]] = {}
        participant.listen(EpochValueIsRead, self._note)

    def _note(self, read: EpochValueIsRead) -> None:
        if not read.item.is_object and self._wanted(read.item):
            self._sums[read.item.key] = read.item.local_sums()

    def own_total(self, item: Logged) -> float | None:
        """As of the latest read."""
        return self._sums[item.key][0] if item.key in self._sums else None

    def items(self) -> list[Logged]:
        """The keys that have an epoch value meant to speak for all ranks."""
        shared = (item for item in self.logs.keys() if not (item.rank_zero_only or item.own_group))  # noqa: SIM118
        return [item for item in shared if item.on_epoch and item.epoch_value is not None]

    def read(self, item: Logged) -> EpochValue:
        names, value = (item.epoch_name, item.name), scalar(item.epoch_value)
        if not (item.synced or item.is_object or item.key in self._natures) and self._job.topology.rank == 0:
            self._natures[item.key] = origins.nature_of(self._job, item.name, self.logs.line_of(item.key))
        sums, nature = self._sums.get(item.key), self._natures.get(item.key, "")
        return EpochValue(names, source_of(item), item.synced, value, item.reduction, sums, nature)


def scalar(value: object) -> float | None:
    return float(value) if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() else None


def source_of(item: Logged) -> Source:
    if item.synced:
        return "own group" if item.own_group else "synced"
    if item.rank_zero_only and item.metric is None:
        return "rank_zero_only"
    return "object" if item.metric is not None else "epoch" if "epoch" in item.hook else "step"
