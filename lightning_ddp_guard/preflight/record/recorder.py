"""The callback of a rank, which records its samples and its weights."""

from collections.abc import Iterable, Iterator, Mapping

import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.preflight.record import loaders, torch_internals
from lightning_ddp_guard.preflight.record.callback import RecordingCallback
from lightning_ddp_guard.preflight.record.records import LoaderLog


class RankRecorder(RecordingCallback):
    def wrap_loader(self, loader: Iterable[object]) -> Iterable[object]:
        log = LoaderLog(loaders.length_of(loader))
        self.record.loaders.append(log)

        def batches() -> Iterator[object]:
            log.validates = self.trainer.validating
            log.passes.append([])
            return loaders.record_batches(loader, log.passes[-1], self.store, self.randomness)

        return loaders.LoaderProxy(loader, log.length, batches)

    def before_batch(self, index: int) -> None:
        self.record.accumulation.append(self.trainer.accumulate_grad_batches)
        if index == 0 and torch_internals.has_tensors_that_ddp_ignores(self.trainer.lightning_module):
            self.record.inconclusive_reasons.append(
                "DDP is told to ignore some tensors, so the ranks are not copies of one model. Check a"
                " configuration that ignores none."
            )

    def sync_weights(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        if point == "validation":
            self._adopt_rank_zero(tensors)
        if self.spec.rank == 0:
            self.record.weights[point] = self.store_tensors(tensors)

    def _adopt_rank_zero(self, tensors: Mapping[str, Tensor]) -> None:
        """Metrics are compared at equal weights, whatever training did to each rank's."""
        shared = [self.store_tensors(tensors) if self.spec.rank == 0 else {}]
        dist.broadcast_object_list(shared)
        for name, key in shared[0].items():
            if name in tensors and self.spec.rank and (value := self.store.tensor(key)).shape == tensors[name].shape:
                torch_internals.overwrite(tensors[name], value)
