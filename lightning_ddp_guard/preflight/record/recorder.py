"""The callback of a rank, which records its samples, its weights and what the job's code does."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.preflight.record import calls, loaders, optimizers, places, torch_internals
from lightning_ddp_guard.preflight.record.callback import RecordingCallback
from lightning_ddp_guard.preflight.record.observations import CollectiveCall
from lightning_ddp_guard.preflight.record.records import LoaderLog
from lightning_ddp_guard.taps.ddp import has_comm_hook


class RankRecorder(RecordingCallback):
    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        calls.watch_collectives(self.taps, self._note_collective)
        calls.watch_logging(self.taps, trainer, self.record.log_calls)
        self._reduced: list[Tensor] = []
        self.taps.before(DistributedDataParallel, "__init__", self._note_reduced)

    def _note_reduced(self, _: object, module: nn.Module, *__: object, **___: object) -> None:
        self._reduced += [parameter for parameter in module.parameters() if parameter.requires_grad]

    def _note_collective(self, call: CollectiveCall) -> None:
        if self.trainer.validating:
            self.record.validation_collectives.append(call)
        elif self.sampler:
            self.passes.collectives.append(replace(call, modules=tuple(self.sampler.running)))

    def finish(self) -> NoReturn:
        if self.spec.rank == 0 and self.record.steps:
            job, wrapper = self.record.job, self.trainer.strategy.model
            reduced = {id(parameter) for parameter in self._reduced}
            trained = {name for step in self.record.steps for name in step.given}
            job.outside_reducer = [n for n, p in self.parameters().items() if n in trained and id(p) not in reduced]
            job.manual_optimization = not self.trainer.lightning_module.automatic_optimization
            if isinstance(wrapper, DistributedDataParallel):
                job.has_comm_hook, job.static_graph = has_comm_hook(wrapper), wrapper.static_graph
            places.read_source(self.trainer, self.record)
        super().finish()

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

    def sync_optimizers(self, point: str) -> None:
        if self.spec.rank == 0:
            parameters = self.parameters()
            self.record.optimizers[point] = [
                optimizers.snapshot(optimizer, parameters, self.store) for optimizer in self.trainer.optimizers
            ]

    def _adopt_rank_zero(self, tensors: Mapping[str, Tensor]) -> None:
        """Metrics are compared at equal weights, whatever training did to each rank's."""
        shared = [self.store_tensors(tensors) if self.spec.rank == 0 else {}]
        dist.broadcast_object_list(shared)
        for name, key in shared[0].items():
            if name in tensors and self.spec.rank and (value := self.store.tensor(key)).shape == tensors[name].shape:
                torch_internals.overwrite(tensors[name], value)
