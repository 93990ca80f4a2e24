"""The callback that notes gradients and metrics, in the same way on the ranks and in the one process."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import Callback, LightningModule, Trainer
from lightning_ddp_guard.preflight.record import randomness
from lightning_ddp_guard.preflight.record.activations import ActivationSampler
from lightning_ddp_guard.preflight.record.optimizers import StepWatcher
from lightning_ddp_guard.preflight.record.passes import BackwardPasses
from lightning_ddp_guard.preflight.record.records import OptimizerStep, ProcessRecord, ProcessSpec, TensorKeys
from lightning_ddp_guard.preflight.record.store import DiskStore, digest, pack
from lightning_ddp_guard.taps.layers import NormWithStatistics
from lightning_ddp_guard.taps.tap import Account, Meter, Taps


class RecordingCallback(Callback):
    """Subclasses say where batches come from and how weights are kept equal."""

    def __init__(self, spec: ProcessSpec, record: ProcessRecord, finish: Callable[[ProcessRecord], NoReturn]) -> None:
        self.spec, self.record, self._finish = spec, record, finish
        self.store = DiskStore(spec.store)
        self.randomness = randomness.SharedRandomStream()
        self.taps = Taps(Account(Meter(), _raise))
        self.passes = BackwardPasses()
        self.sampler: ActivationSampler | None = None
        self._batch = -1
        self._buffers: TensorKeys | None = None
        self._step_is_noted = False
        self._training_keys: set[str] = set()

    def wrap_loader(self, loader: Iterable[object]) -> Iterable[object]:
        raise NotImplementedError

    def sync_weights(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        raise NotImplementedError

    def sync_optimizers(self, point: str) -> None:
        raise NotImplementedError

    def before_batch(self, index: int) -> None:
        raise NotImplementedError

    def attach(self, trainer: Trainer) -> None:
        self.trainer = trainer
        internals.callbacks_of(trainer).insert(0, self)
        self._step_watcher = StepWatcher(self._begin_step, self._note_given, self._end_step)
        process = cast(Callable[[object], Iterable[object]], trainer.strategy.process_dataloader)
        vars(trainer.strategy)["process_dataloader"] = lambda loader: self.wrap_loader(process(loader))

    def finish(self) -> NoReturn:
        self._note_unshared_draws("validation" if self.trainer.validating else "training")
        self._finish(self.record)

    def store_tensors(self, tensors: Mapping[str, Tensor]) -> TensorKeys:
        """Of the other ranks it is enough to know whether they agree with rank 0."""
        keep = self.store.put if self.spec.rank == 0 else digest
        return {name: keep(pack(tensor.detach().to_dense())) for name, tensor in tensors.items()}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        randomness.switch_off_dropout_layers(pl_module)
        self.sampler = ActivationSampler(pl_module, len(self.spec.run.recorded) or 1)
        self.randomness.share()
        if self.spec.run.measure_noise:
            self.randomness.watch_unshared_draws()
        for optimizer in trainer.optimizers:
            self._step_watcher.watch(optimizer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, *_: object, **__: object
    ) -> None:
        self._batch += 1
        self.before_batch(self._batch)
        # Buffers start equal and then go their own way, so that a queue of local keys shows in the gradients.
        buffers = {} if self._batch else dict(pl_module.named_buffers())
        self.sync_weights(f"batch {self._batch}", self.parameters() | buffers)
        self.sync_optimizers(f"batch {self._batch}")
        if self._buffers is None:
            self._buffers = self.store_tensors(_state_buffers(pl_module))
        if self.sampler:
            self.sampler.expect(batch)
        self.passes.start_batch(self.parameters().values() if self.spec.run.shrink_gradients else ())

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.passes.before_backward(loss, getattr(trainer.strategy.model, "require_backward_grad_sync", True))
        self.record.loss_epsilon = max(self.record.loss_epsilon, torch.finfo(loss.dtype).eps)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.passes.after_backward(self.parameters())

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, *_: object, **__: object
    ) -> None:
        self._begin_step(optimizer)

    def _begin_step(self, optimizer: Optimizer) -> None:
        if self._step_is_noted or self.sampler is None:
            return
        self._step_is_noted = True
        self.sync_optimizers(f"step {len(self.record.steps)}")
        present = self._gradients(optimizer)
        gradients = {name: self.passes.gradients.get(name, gradient) for name, gradient in present.items()}
        index = next((i for i, known in enumerate(self.trainer.optimizers) if known is optimizer), 0)
        keys, given, activations = self.store_tensors(gradients), self.store_tensors(present), self.sampler.take()
        buffers, draws, passes = self._buffers or {}, self.randomness.draws(), self.passes.take()
        self.record.steps.append(OptimizerStep(self._batch, index, keys, given, activations, buffers, draws, passes))
        dtypes = {gradient.dtype for gradient in gradients.values()}
        if self.spec.run.keep_precision:
            dtypes |= _autocast_dtypes(self.trainer)
        epsilons = [torch.finfo(dtype).eps for dtype in dtypes]
        self.record.epsilon = max(self.record.epsilon, self.sampler.epsilon, *epsilons)

    def _note_given(self, optimizer: Optimizer) -> None:
        """A gradient that is gone by now keeps its value: a rank may drop those that another rank applies."""
        if self._step_is_noted:
            step = self.record.steps[-1]
            step.given.update(self.store_tensors(self._gradients(optimizer)))
            step.passes.later_collectives.extend(self.passes.take_collectives())

    def _end_step(self) -> None:
        self._step_is_noted = False
        # The next optimizer of this batch must start from equal weights too.
        self.sync_weights(f"step {len(self.record.steps)}", self.parameters())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        self.passes.end_batch()
        self._step_is_noted = False
        stepped = {step.batch for step in self.record.steps}
        if self._batch in stepped:
            self._buffers = None
        if len(stepped) >= self.spec.run.steps or 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True  # Lightning validates before it stops

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.sampler:
            self.sampler.remove()
        self._note_unshared_draws("training")
        self.randomness.share()
        self.sync_weights("validation", self.parameters() | dict(pl_module.named_buffers()))
        self._training_keys = set(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for key, value in trainer.callback_metrics.items():
            if key not in self._training_keys:
                self.record.metrics[key] = float(value) if torch.as_tensor(value).numel() == 1 else math.nan
        self.record.validation_draws = self.randomness.draws()
        self.finish()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finish()

    def _note_unshared_draws(self, phase: str) -> None:
        if self.randomness.take_unshared_draws():
            self.record.unshared_draws.add(phase)

    def parameters(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = dict(self.trainer.lightning_module.named_parameters())
        known = {id(parameter) for parameter in named.values()}
        for index, optimizer in enumerate(self.trainer.optimizers):
            held = (p for group in optimizer.param_groups for p in group["params"])
            named |= {f"optimizer {index}, tensor {i}": p for i, p in enumerate(held) if id(p) not in known}
        return named

    def _gradients(self, optimizer: Optimizer) -> dict[str, Tensor]:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        return {name: p.grad for name, p in self.parameters().items() if id(p) in stepped and p.grad is not None}


def _raise(error: Exception) -> None:
    raise error


def _state_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    """Running statistics are left out: they take no part in a training step."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if not isinstance(module, NormWithStatistics)
        for name, buffer in module.named_buffers(prefix, recurse=False)
    }


def _autocast_dtypes(trainer: Trainer) -> set[torch.dtype]:
    precision = str(trainer.precision)
    return {torch.bfloat16} if "bf16" in precision else {torch.float16} if "16" in precision else set()
