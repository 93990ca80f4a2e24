"""The callback of a Trainer's rank, which records its samples and what the job's code does."""

from collections.abc import Iterable, Iterator

import torch.distributed as dist

from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.preflight.record import calls, loaders, places, sharding, torch_internals
from lightning_ddp_guard.preflight.record.callback import RecordingCallback
from lightning_ddp_guard.preflight.record.observations import CollectiveCall
from lightning_ddp_guard.preflight.record.records import LoaderLog
from lightning_ddp_guard.taps.meshes import is_distributed


class RankRecorder(RecordingCallback):
    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        calls.watch_collectives(self.recording.taps, self._note_collective)
        calls.watch_logging(self.recording.taps, trainer, self.record.log_calls)

    def _note_collective(self, call: CollectiveCall) -> None:
        if self.trainer.validating:
            self.record.validation_collectives.append(call)
        else:
            self.recording.note_collective(call)

    def steps_are_over(self) -> None:
        super().steps_are_over()
        if self.spec.rank == 0 and self.record.steps:
            self.recording.describe_job([self.trainer.strategy.model])
            self.record.job.manual_optimization = not self.trainer.lightning_module.automatic_optimization
            places.read_a_trainers_source(self.trainer, self.record)

    def wrap_loader(self, loader: Iterable[object]) -> Iterable[object]:
        log, recording = LoaderLog(loaders.length_of(loader)), self.recording
        self.record.loaders.append(log)

        def batches() -> Iterator[object]:
            log.validates = self.trainer.validating
            log.passes.append([])
            return loaders.record_batches(loader, log.passes[-1], recording.store, recording.randomness)

        return loaders.LoaderProxy(loader, log.length, batches)

    def before_batch(self, index: int) -> None:
        self.record.accumulation.append(self.trainer.accumulate_grad_batches)

    def before_validation(self) -> None:
        """Metrics are compared at equal weights, whatever training did to each rank's."""
        recording = self.recording
        sharding.reshard(recording.model)
        held = recording.parameters() | dict(recording.model.named_buffers())
        tensors = {name: tensor for name, tensor in held.items() if not is_distributed(tensor)}
        shared = [recording.weights.keys_of(tensors) if self.spec.rank == 0 else {}]
        dist.broadcast_object_list(shared)
        for name, key in shared[0].items() if self.spec.rank else ():
            if name in tensors and (value := recording.store.tensor(key)).shape == tensors[name].shape:
                torch_internals.overwrite(tensors[name], value)
