"""The observer of a rank."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.compat import parity as compat
from lightning_ddp_guard.parity import loaders
from lightning_ddp_guard.parity.observer import Observer
from lightning_ddp_guard.parity.records import LoaderLog


class Recorder(Observer):
    def stand_in_for(self, loader: Any) -> Any:
        log = LoaderLog(loaders.length_of(loader))
        self.trace.loaders.append(log)

        def batches() -> Iterator[Any]:
            log.validates = self.trainer.validating
            log.passes.append([])
            return loaders.record(loader, log.passes[-1], self.store, self.randomness)

        return loaders.StandIn(loader, log.length, batches)

    def before_batch(self, index: int) -> None:
        self.trace.accumulation.append(self.trainer.accumulate_grad_batches)
        if index == 0 and compat.has_tensors_that_ddp_ignores(self.trainer.lightning_module):
            self.trace.doubts.append(
                "DDP is told to ignore some tensors, so the ranks are not copies of one model. Check a"
                " configuration that ignores none."
            )

    def equalise(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        if point == "validation":
            self._adopt_rank_zero(tensors)
        if self.seat.rank == 0:
            self.trace.weights[point] = self.manifest(tensors)

    def _adopt_rank_zero(self, tensors: Mapping[str, Tensor]) -> None:
        """Metrics are compared at equal weights, whatever training did to each rank's."""
        shared = [self.manifest(tensors) if self.seat.rank == 0 else {}]
        dist.broadcast_object_list(shared)
        for name, key in shared[0].items():
            if name in tensors and self.seat.rank and (value := self.store.get(key)).shape == tensors[name].shape:
                compat.overwrite(tensors[name], value)
