"""The callback that notes gradients and metrics, in the same way on the ranks and in the one process."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_ddp_guard.compat.layers import NormWithStatistics
from lightning_ddp_guard.compat.namespaces import Callback
from lightning_ddp_guard.parity import randomness, takeover
from lightning_ddp_guard.parity.probes import Prober
from lightning_ddp_guard.parity.records import Manifest, Seat, Step, Trace
from lightning_ddp_guard.parity.store import Store, digest, pack


class Observer(Callback):
    """Subclasses say where batches come from and how weights are kept equal."""

    def __init__(self, seat: Seat, trace: Trace, finish: Callable[[Trace], NoReturn]) -> None:
        self.seat, self.trace, self._finish = seat, trace, finish
        self.store = Store(seat.store)
        self.randomness = randomness.Randomness()
        self._prober: Prober | None = None
        self._batch = -1
        self._losses: list[float] = []
        self._buffers: Manifest | None = None
        self._step_is_noted = False
        self._training_keys: set[str] = set()

    def stand_in_for(self, loader: Any) -> Any:
        raise NotImplementedError

    def equalise(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        raise NotImplementedError

    def before_batch(self, index: int) -> None:
        raise NotImplementedError

    def attach(self, trainer: Any) -> None:
        self.trainer = trainer
        takeover.drop_side_effects(trainer)
        trainer.callbacks.insert(0, self)
        process = trainer.strategy.process_dataloader
        trainer.strategy.process_dataloader = lambda loader: self.stand_in_for(process(loader))

    def finish(self) -> NoReturn:
        self._note_private_draws("validation" if self.trainer.validating else "training")
        self._finish(self.trace)

    def manifest(self, tensors: Mapping[str, Tensor]) -> Manifest:
        """Of the other ranks it is enough to know whether they agree with rank 0."""
        keep = self.store.put if self.seat.rank == 0 else digest
        return {name: keep(pack(tensor.detach().to_dense())) for name, tensor in tensors.items()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        takeover.drop_side_effects(trainer)  # now with those from configure_callbacks

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        randomness.switch_off_dropout_layers(pl_module)
        self._prober = Prober(pl_module)
        self.randomness.share()
        if self.seat.plan.measure_noise:
            self.randomness.watch_private_draws()
        for optimizer in trainer.optimizers:
            optimizer.step = self._watched_step(optimizer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._batch += 1
        self.before_batch(self._batch)
        # Buffers start equal and then go their own way, so that a queue of local keys shows in the gradients.
        buffers = {} if self._batch else dict(pl_module.named_buffers())
        self.equalise(f"batch {self._batch}", self._parameters() | buffers)
        if self._buffers is None:
            self._buffers = self.manifest(_state_buffers(pl_module))

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._losses.append(float(loss.detach().double().sum()))
        self.trace.loss_epsilon = max(self.trace.loss_epsilon, torch.finfo(loss.dtype).eps)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any, *_: Any) -> None:
        if self._step_is_noted or self._prober is None:
            return
        self._step_is_noted = True
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        gradients = {name: p.grad for name, p in self._parameters().items() if id(p) in stepped and p.grad is not None}
        index = next((i for i, known in enumerate(trainer.optimizers) if known is optimizer), 0)
        manifest, probes, draws = self.manifest(gradients), self._prober.take(), self.randomness.draws()
        self.trace.steps.append(Step(self._batch, index, manifest, self._losses, probes, self._buffers or {}, draws))
        self._losses = []
        dtypes = {gradient.dtype for gradient in gradients.values()} | takeover.autocast_dtypes(trainer)
        epsilons = [torch.finfo(dtype).eps for dtype in dtypes]
        self.trace.epsilon = max(self.trace.epsilon, self._prober.epsilon, *epsilons)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._step_is_noted = False
        stepped = {step.batch for step in self.trace.steps}
        if self._batch in stepped:
            self._buffers = None
        if len(stepped) >= self.seat.plan.steps or 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True  # Lightning validates before it stops

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._prober:
            self._prober.remove()
        self._note_private_draws("training")
        self.randomness.share()
        self.equalise("validation", self._parameters() | dict(pl_module.named_buffers()))
        self._training_keys = set(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        for key, value in trainer.callback_metrics.items():
            if key not in self._training_keys:
                self.trace.metrics[key] = float(value) if torch.as_tensor(value).numel() == 1 else math.nan
        self.trace.validation_draws = self.randomness.draws()
        self.finish()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.finish()

    def _note_private_draws(self, phase: str) -> None:
        if self.randomness.take_private_draws():
            self.trace.private_draws.add(phase)

    def _parameters(self) -> dict[str, Tensor]:
        named = dict(self.trainer.lightning_module.named_parameters())
        known = {id(parameter) for parameter in named.values()}
        for index, optimizer in enumerate(self.trainer.optimizers):
            held = (p for group in optimizer.param_groups for p in group["params"])
            named |= {f"optimizer {index}, tensor {i}": p for i, p in enumerate(held) if id(p) not in known}
        return named

    def _watched_step(self, optimizer: Any) -> Callable[..., Any]:
        step = optimizer.step

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not args and kwargs.get("closure") is None:  # called past Lightning, so no hook will come
                self.on_before_optimizer_step(self.trainer, None, optimizer)
            result = step(*args, **kwargs)
            self._step_is_noted = False
            # The next optimizer of this batch must start from equal weights too.
            self.equalise(f"step {len(self.trace.steps)}", self._parameters())
            return result

        return watched


def _state_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    """Running statistics are left out: they take no part in a training step."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if not isinstance(module, NormWithStatistics)
        for name, buffer in module.named_buffers(prefix, recurse=False)
    }
