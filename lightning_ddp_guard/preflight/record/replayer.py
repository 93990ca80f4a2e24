"""The callback of the one process, which gives a Trainer's loaders the ranks' samples."""

from collections.abc import Callable, Iterable

from torch import Tensor

from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.preflight.record import loaders, variables
from lightning_ddp_guard.preflight.record.callback import RecordingCallback
from lightning_ddp_guard.preflight.record.joining import LoaderReplay
from lightning_ddp_guard.preflight.record.records import NotComparable
from lightning_ddp_guard.preflight.record.weights import SAME_ON_ANY_SIZE


class OneProcessReplayer(RecordingCallback):
    _loaders_seen = 0

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        all_gather: Callable[..., Tensor] = trainer.strategy.all_gather

        def gather_from_one(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
            self.record.called_all_gather = True
            # One process loses no gradient in a gather, even where it stands in for a group.
            return tensor[None] if self.spec.run.with_process_group else all_gather(tensor, *args, **kwargs)

        trainer.strategy.all_gather = gather_from_one  # type: ignore[method-assign]

    def wrap_loader(self, loader: Iterable[object]) -> Iterable[object]:
        index, run = self._loaders_seen, self.spec.run
        self._loaders_seen += 1
        if any(index >= len(record.loaders) for record in run.recorded):
            raise NotComparable(f"The number of loaders differs in one process. {SAME_ON_ANY_SIZE}")
        logs = [record.loaders[index] for record in run.recorded]
        if run.only_rank is not None and (logs[0].validates or not run.only_in_evaluation):
            logs = [logs[run.only_rank]]
        replay = LoaderReplay(loader, logs, run, self.recording.store, self.recording.randomness, self.record)
        return loaders.LoaderProxy(loader, replay.length(), replay.batches)

    def before_batch(self, index: int) -> None:
        recorded = self.spec.run.recorded
        if index >= len(recorded[0].accumulation):
            self.steps_are_over()
            self.recording.finish()
        self.trainer.accumulate_grad_batches = recorded[0].accumulation[index]
        if index == 0 and (self.spec.run.only_rank is None or self.spec.run.only_in_evaluation):
            sizes = [batch.size for log in recorded[0].loaders for batches in log.passes for batch in batches]
            self._scale_batch_size(sizes[0] if sizes else 0, len(recorded))

    def _scale_batch_size(self, size: int, ranks: int) -> None:
        """A step may use its configured batch size, which for one process is `ranks` times larger."""
        owners = [*self.trainer.lightning_module.modules(), getattr(self.trainer, "datamodule", None)]
        variables.rewrite(variables.BATCH_SIZE, size, size * ranks, owners)
