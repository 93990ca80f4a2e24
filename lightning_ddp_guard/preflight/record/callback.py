"""The callback that records a Trainer's gradients and metrics, in the same way on the ranks and in the one process."""

import math
from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer import topology
from lightning_ddp_guard.frameworks.trainer.namespaces import Callback, LightningModule, Trainer
from lightning_ddp_guard.frameworks.trainer.wording import TRAINER_WORDS
from lightning_ddp_guard.preflight.record.optimizers import StepWatcher
from lightning_ddp_guard.preflight.record.recording import Recording
from lightning_ddp_guard.preflight.record.records import Moment


class RecordingCallback(Callback):
    """Subclasses say where batches come from."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.spec, self.record = recording, recording.spec, recording.record
        self.moment: Moment | None = None
        self._training_keys: set[str] = set()

    def wrap_loader(self, loader: Iterable[object]) -> Iterable[object]:
        raise NotImplementedError

    def before_batch(self, index: int) -> None:
        raise NotImplementedError

    def before_validation(self) -> None: ...

    def steps_are_over(self) -> None:
        self.recording.follows_draws = False
        self.recording.note_unshared_draws("training")

    def attach(self, trainer: Trainer) -> None:
        self.trainer, recording = trainer, self.recording
        internals.callbacks_of(trainer).insert(0, self)
        self._step_watcher = StepWatcher(recording.begin_step, recording.note_given, recording.end_step)
        process = cast(Callable[[object], Iterable[object]], trainer.strategy.process_dataloader)
        vars(trainer.strategy)["process_dataloader"] = lambda loader: self.wrap_loader(process(loader))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recording, self.record.job.words = self.recording, TRAINER_WORDS
        recording.model, recording.optimizers = pl_module, lambda: trainer.optimizers
        recording.randomness.share(of_torch=False)
        recording.training_starts(topology.mesh_of(trainer))
        for optimizer in trainer.optimizers:
            self._step_watcher.watch(optimizer)
        if self.spec.run.keep_precision and "16" in (precision := str(trainer.precision)):
            self.record.epsilon = torch.finfo(torch.bfloat16 if "bf16" in precision else torch.float16).eps

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, *_: object, **__: object
    ) -> None:
        self.moment = "in a pass"
        self.before_batch(self.recording.batch + 1)
        self.recording.batch_starts(batch)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        synced = getattr(trainer.strategy.model, "require_backward_grad_sync", True)
        self.recording.before_backward(loss, "synced" if synced else "unsynced")

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.recording.after_backward()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, *_: object, **__: object
    ) -> None:
        self.recording.begin_step(optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        if self.recording.batch_ends() >= self.spec.run.steps or 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True  # Lightning validates before it stops

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.recording.sampler:
            self.recording.sampler.remove()
        self.steps_are_over()
        self.recording.randomness.share()
        self.before_validation()
        self.recording.sync("validation", with_buffers=True)
        self._training_keys = set(trainer.callback_metrics)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.moment = "after an evaluation"

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for key, value in trainer.callback_metrics.items():
            if key not in self._training_keys:
                self.record.metrics[key] = float(value) if torch.as_tensor(value).numel() == 1 else math.nan
        self.record.validation_draws = self.recording.randomness.draws()
        self.recording.note_unshared_draws("validation")
        trainer.should_stop = True
        self.recording.complete()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.recording.is_complete:
            self.moment = "after training"
            self.steps_are_over()
        trainer.should_stop = True
        self.recording.complete()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.recording.finish()
