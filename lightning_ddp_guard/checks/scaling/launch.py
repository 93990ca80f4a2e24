"""Notes how many processes were asked for, and how many a launcher started."""

import os
from collections.abc import Iterator

from lightning_ddp_guard.checks.scaling.judges.sizes import Processes
from lightning_ddp_guard.checks.scaling.rules import WrongWorldSize
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.engine.observer import ALL_STAGES, Observer
from lightning_ddp_guard.taps import process_group

# Each launcher's count, and a variable that only a process which it started has. A batch script has no step.
_LAUNCHERS = {
    "WORLD_SIZE": "RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
}


class Launch(Observer):
    rules = (WrongWorldSize,)
    stages = ALL_STAGES
    runs_alone = True
    concerns = "loop"

    def observe(self, point: Point) -> Iterator[Processes]:
        if point is Point.SETUP and (trainer := self.job.trainer):
            # One device is the way to evaluate exactly, also inside a launched job.
            alone = self.job.stage == "fit" and self.world_size == 1 and not process_group.is_initialized()
            copies = _launched_copies() if alone else (0, "")
            yield Processes(trainer.data_shards, trainer.devices, trainer.nodes, *copies)


def _launched_copies() -> tuple[int, str]:
    counts = ((os.environ.get(name, ""), name) for name, own in _LAUNCHERS.items() if own in os.environ)
    return next(((int(count), name) for count, name in counts if count.isdigit() and int(count) > 1), (0, ""))
