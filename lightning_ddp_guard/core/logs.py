"""Values that a loop logs and reduces for the user, as `self.log` does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Frozen

if TYPE_CHECKING:
    from torch import Tensor
    from torchmetrics import Metric

KeyTemplate = Mapping[str, str | bool | int | None]  # how a key was logged, in the driver's own terms


class Logged(Protocol):
    """One key."""

    key: str  # unique, where two hooks log one name
    name: str
    epoch_name: str
    step_name: str
    hook: str
    on_step: bool
    on_epoch: bool
    reduction: str
    rank_zero_only: bool
    own_group: bool
    is_object: bool
    metric: Metric | None

    @property
    def synced(self) -> bool: ...
    @property
    def awaits_reduction(self) -> bool:
        """Whether reading its epoch value would run collectives in the default group."""

    @property
    def epoch_value(self) -> Tensor | None: ...

    def local_sums(self) -> tuple[float, float]:
        """This rank's running value and, for a mean, its weight. The reduction overwrites the weight."""

    def template(self) -> KeyTemplate: ...


class Monitor(Frozen):
    kind: Literal["checkpoint", "early stop", "plateau"]
    name: str
    each_step: bool = False


class Logs(Protocol):
    """Nothing here reduces a value."""

    def keys(self) -> Sequence[Logged]:
        """Of the training epoch or the evaluation that is running."""

    def line_of(self, name: str) -> Line | None:
        """Where a key, or a value of that name, was first logged."""

    def monitors(self) -> Sequence[Monitor]: ...
    def shown(self) -> Mapping[str, Tensor]:
        """What monitors and callbacks last read."""


class LogEditor(Protocol):
    def set_epoch_value(self, key: str, value: float) -> None: ...
    def set_step_value(self, name: str, value: float) -> None: ...
    def compute_over_ranks(self, key: str) -> None:
        """Work out a logged torchmetrics object over all ranks, whatever its `sync_on_compute` says."""

    def add_empty_key(self, template: KeyTemplate) -> None:
        """Log, with no weight, a key that only the ranks with batches have logged."""

    def allow_uneven_batches(self) -> Callable[[], None]:
        """In this evaluation logging runs no collective, and all loaders' values are read at its end.

        Returns what undoes that.
        """
