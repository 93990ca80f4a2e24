"""Records a plain loop through torch's seams, in the same way on the ranks and in the one process."""

import gc
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_ddp_guard.core.job import Backward
from lightning_ddp_guard.frameworks.loop import models
from lightning_ddp_guard.frameworks.loop.optimizers import tensors_of
from lightning_ddp_guard.frameworks.loop.wording import words_of_the_caller
from lightning_ddp_guard.preflight.record import calls, places
from lightning_ddp_guard.preflight.record.batches import tensors_in
from lightning_ddp_guard.preflight.record.loop_loaders import LoopLoaders
from lightning_ddp_guard.preflight.record.recording import Recording
from lightning_ddp_guard.preflight.record.records import Moment
from lightning_ddp_guard.taps import meshes
from lightning_ddp_guard.taps.census import Census
from lightning_ddp_guard.taps.layers import is_recomputing
from lightning_ddp_guard.taps.tap import Taps
from lightning_ddp_guard.taps.training import Run, around_backward

MAX_INPUT_ROWS = 4096


class LoopRecorder:
    """A batch is all that leads up to an optimizer step."""

    def __init__(self, recording: Recording, taps: Taps) -> None:
        self._recording, self._record, self._run = recording, recording.record, recording.spec.run
        self._census, self._loaders = (census := Census(taps)), LoopLoaders(recording, taps, census)
        self._stepped: list[Optimizer] = []
        recording.optimizers = lambda: self._stepped
        self._has_optimizer = self._in_batch = self._input_is_noted = False
        self._route: Backward = "around the wrapper"
        self._nesting = self._backwards = 0
        self._inputs: list[float] = []
        taps.after(Optimizer, "__init__", self._optimizer_is_made)
        taps.before(DistributedDataParallel, "_pre_forward", self._goes_through)
        taps.hook(register_module_forward_pre_hook, self._module_runs)
        around_backward(taps, self._runs_backward)
        taps.hook(register_optimizer_step_pre_hook, self._before_step)
        taps.hook(register_optimizer_step_post_hook, self._after_step)
        calls.watch_collectives(taps, recording.note_collective)

    @property
    def moment(self) -> Moment | None:
        return self._loaders.moment if self._record.steps else None

    def _optimizer_is_made(self, *_: object, **__: object) -> None:
        """A loop may draw its first batch before it calls a model."""
        self._has_optimizer = self._recording.follows_draws = True

    def _goes_through(self, wrapper: DistributedDataParallel, /, *_: object, **__: object) -> None:
        if torch.is_grad_enabled():
            self._route = "synced" if wrapper.require_backward_grad_sync else "unsynced"

    def _module_runs(self, module: nn.Module, inputs: object) -> None:
        if not self._has_optimizer or is_recomputing() or not (torch.is_grad_enabled() and module.training):
            return
        if self._recording.sampler is None:
            self._training_starts()
        if not self._in_batch:
            self._in_batch = True
            self._recording.batch_starts([inputs, self._loaders.latest])
        if not self._input_is_noted and (rows := next((t for t in tensors_in(inputs) if t.dim()), None)) is not None:
            self._input_is_noted = True
            self._inputs += rows.detach()[:MAX_INPUT_ROWS].unsqueeze(-1).flatten(1).double().sum(1).tolist()

    def _training_starts(self) -> None:
        gc.collect()  # a model that was thrown away must be gone in every process
        recording = self._recording
        recording.model = models.as_one(list(self._trained_models()) or [nn.Module()])
        if self._loaders.latest is None:  # the step itself may draw its samples, so each rank keeps its stream
            recording.randomness.count_from_here()
        recording.training_starts()

    def _trained_models(self) -> Iterator[nn.Module]:
        """In the order in which they were made. Others, such as an EMA, may exist on one rank alone."""
        trained = {id(tensor) for optimizer in self._census.all(Optimizer) for tensor in tensors_of(optimizer)}
        outermost = {id(models.without_wrappers(module)) for module in models.outermost_modules(self._census)}
        for module in self._census.all(nn.Module):
            held = meshes.named_parameters(module).values() if id(module) in outermost else ()
            # Sharding may have replaced the tensors that an optimizer holds.
            if any(
                id(tensor) in trained or (tensor.requires_grad and meshes.is_distributed(tensor)) for tensor in held
            ):
                trained -= set(map(id, held))
                yield module

    def _runs_backward(self, loss: Tensor | None, backward: Run) -> None:
        if not self._in_batch:
            return
        self._loaders.note_backward()
        if not self._record.job.words.is_sharded:
            self._record.job.words = words_of_the_caller(self._record.job.words)
        route = self._route if self._census.all(DistributedDataParallel) else "unwrapped"
        self._route, self._input_is_noted, self._backwards = "around the wrapper", False, self._backwards + 1
        if loss is not None:
            self._recording.before_backward(loss, route)
        backward()
        self._recording.after_backward()

    def _before_step(self, optimizer: Optimizer, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self._nesting += 1
        if self._nesting == 1 and not any(map(callable, (*args[1:], *kwargs.values()))):
            self._note_step(optimizer)

    def _note_step(self, optimizer: Optimizer) -> bool:
        """False for an optimizer of something else than parameters, such as an attack's."""
        if self._recording.sampler is None or not any(isinstance(t, nn.Parameter) for t in tensors_of(optimizer)):
            return False
        self._stepped += [optimizer] * (optimizer not in self._stepped)
        steps = len(self._record.steps)
        self._recording.begin_step(optimizer)
        if len(self._record.steps) > steps:
            self._recording.note_given(optimizer)
            self._record.inputs.append(sorted(self._inputs))
            self._record.accumulation.append(self._backwards)
            self._record.fetched.append(self._loaders.fetched)
            self._inputs, self._backwards = [], 0
        return True

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._nesting -= 1
        if not self._nesting and self._note_step(optimizer):  # a closure has made the gradients only now
            self._recording.end_step()
            self._in_batch = False
            if self._recording.batch_ends() == self._run.steps:
                self.steps_are_over()
                if not self._run.validate:
                    self._recording.finish()

    def steps_are_over(self) -> None:
        recording = self._recording
        if self._record.steps and not recording.is_complete:
            recording.note_unshared_draws("training")
            if recording.spec.rank == 0 and not self._run.recorded:
                recording.describe_job(self._census.all(DistributedDataParallel))
                places.read_a_loops_source(recording.model, self._record)
            recording.complete()
