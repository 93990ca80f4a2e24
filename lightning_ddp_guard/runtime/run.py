"""What the checks of one stage share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from lightning_ddp_guard.compat import loaders, process_group
from lightning_ddp_guard.compat.patches import Patches, Unavailable
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.runtime import batches
from lightning_ddp_guard.runtime.cost import Meter
from lightning_ddp_guard.runtime.pulse import Position
from lightning_ddp_guard.runtime.schedule import Schedule

if TYPE_CHECKING:
    from lightning_ddp_guard.runtime.auditor import Auditor
    from lightning_ddp_guard.runtime.check import Check


class Run:
    auditor: "Auditor"

    def __init__(self, trainer: Any, interval: int | None) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.stage: str = trainer.state.fn.value
        # A process group that the Trainer does not use is not this job's.
        joined = process_group.is_initialized() and hasattr(trainer.strategy, "cluster_environment")
        self.rank: int = dist.get_rank() if joined else 0
        self.world_size: int = dist.get_world_size() if joined else 1
        self.position = Position(self.stage)
        self.schedule = Schedule(interval)
        self.meter = Meter()
        self.patches = Patches()  # undone when the stage ends, however it ends
        self.resumed: dict[str, Any] | None = None  # the guard's state in the checkpoint; empty without one
        self.count = 0  # training batches begun
        self.watching = False
        self.batch_sizes: list[int] = []  # one for each training loader, as of the latest watched batch

    def measure(self, batch: Any) -> None:
        try:
            parts = loaders.split_by_loader(self.trainer, batch)
            declared = [loaders.declared_batch_size(loader) for loader in loaders.training_loaders(self.trainer)]
        except (Unavailable, TypeError):  # a transfer hook may have reshaped the batch
            parts, declared = [batch], [None]
        # A loader of single items may carry whole batches.
        sizes = [size if size and size > 1 else batches.leading_size(p) or size for p, size in zip(parts, declared)]
        self.batch_sizes = [size for size in sizes if size]

    def shielded(self, check: "Check", function: Callable[..., Any]) -> Callable[..., Any]:
        """For hooks that a check installs itself: timed, and silent once the check has crashed."""
        return functools.partial(self.auditor.call, check, function)

    def shield_of(self, check: "Check") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return functools.partial(self.shielded, check)

    def meet(self, check: "Check", point: str, record: Any, closing: bool = False) -> bool:
        """A round of one check's own. False where the ranks could not meet."""
        return self.auditor.meet(point, {check: record}, closing)

    def announce(self, finding: Finding) -> None:
        """Say what a repair did on this rank. It is entered at the next round."""
        self.auditor.announcements.setdefault((finding.rule, finding.subject), finding)

    def note(self, section: str, value: Any) -> None:
        self.auditor.ledger.note(section, value)

    def noted(self, section: str, default: Any) -> Any:
        return self.auditor.ledger.report.sections.get(section, default)
