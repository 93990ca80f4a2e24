"""Follows one training run through torch's seams, and tells the engine."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ddp_guard.checks.scaling.rates import LearningRates
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.status import LEFT, RAN_OUT
from lightning_ddp_guard.frameworks.loop import topology
from lightning_ddp_guard.frameworks.loop.batches import Batches
from lightning_ddp_guard.frameworks.loop.callers import FABRIC, is_called_from
from lightning_ddp_guard.frameworks.loop.driver import LoopDriver
from lightning_ddp_guard.frameworks.loop.epochs import LEFT_EARLY, Epochs
from lightning_ddp_guard.frameworks.loop.models import Wrapped
from lightning_ddp_guard.frameworks.loop.optimizers import holds_any
from lightning_ddp_guard.frameworks.loop.passes import Pass
from lightning_ddp_guard.taps import compiler, stack
from lightning_ddp_guard.taps.layers import is_recomputing
from lightning_ddp_guard.taps.loaders import Loader
from lightning_ddp_guard.taps.training import Run


class Training:
    def __init__(self, driver: LoopDriver, wrapped: Callable[[DistributedDataParallel], Wrapped | None]) -> None:
        self._job, self._stage, self._loop, self._wrapped = driver.job, driver.stage, driver.stage.loop, wrapped
        self._epochs = Epochs(driver.job, driver.stage)
        self._batches = Batches(driver.job, driver.stage, self._epochs)
        self.has_begun = self._has_stepped = self._has_let_go = False
        self._stepped: list[Optimizer] = []  # since anything else happened
        if self._job.topology.why_no_replicas and not (self._job.wrapped or compiler.is_compiled(self._job.model)):
            for kind in set(map(type, self._job.models)):
                driver.stage.taps.before(kind, "__call__", self._model_is_called, in_compiled_code=False)

    def _model_is_called(self, model: nn.Module, /, *args: object, **kwargs: object) -> None:
        """A sharded model has no wrapper whose forward pass would tell where a batch begins."""
        if any(model is own for own in self._job.models) and torch.is_grad_enabled() and not is_recomputing():
            self._steps_are_over()
            self._batches.forward_starts((args, kwargs), model.training, syncs=False)

    def _begin(self) -> None:
        """By now the script has made its optimizers."""
        if not self.has_begun:
            self.has_begun, job = True, self._job
            job.lines["step"] = stack.calling_line()
            job.stepping.find_those_of(job.parameter_ids)
            job.name_unwrapped_modules()
            if reason := topology.why_replicas_drift(job):
                self._stage.drop(lambda kind: kind.needs_replicas, reason)
            self._loop.model_wrapped()

    def iterates(self, loader: Loader) -> None:
        """Any loader may turn out to be for training. What Fabric was given is not known."""
        self._stage.bus.publish(events.LoaderPrepared(None if is_called_from(*FABRIC) else loader, loader, True))

    def _steps_are_over(self) -> None:
        for optimizer in self._stepped:
            for wrapped in self._job.wrapped_of(optimizer):
                wrapped.latest_pass = "around the wrapper"
        self._stepped.clear()

    def before_fetch(self, source: Pass) -> None:
        if source in self._job.passes.epoch:
            self._batches.close()

    def fetch(self, source: Pass, fetch: Run) -> object:
        bus = self._stage.bus
        if not (bus.is_heard(events.BatchIsAwaited) and source in self._job.passes.epoch):
            return fetch()
        bus.publish(events.BatchIsAwaited(False))
        try:
            return fetch()
        finally:
            bus.publish(events.BatchIsAwaited(True))

    def fetched(self, source: Pass, batch: object) -> None:
        self._steps_are_over()
        if source in self._job.passes.epoch:
            self._epochs.deliver(source, batch)
            if not self._has_let_go:
                self._batches.fetched(batch)
        elif any(source.loader is one.loader for one in self._job.passes.epoch):
            self._loop.data_goes_on()

    def ran_out(self, source: Pass) -> None:
        if source in self._job.passes.epoch[:1]:
            self._end_epoch(RAN_OUT if self._job.wrapped or self._job.topology.why_no_replicas else LEFT_EARLY)

    def _end_epoch(self, how: str) -> None:
        self._epochs.end(LEFT_EARLY if self._batches.joined else how, together=not self._batches.joined)

    def forward_starts(self, wrapper: DistributedDataParallel, inputs: object) -> None:
        if not torch.is_grad_enabled() or self._has_let_go or (wrapped := self._wrapped(wrapper)) is None:
            return
        if wrapped not in self._job.wrapped:  # of an earlier stage, and trained on
            self._job.add_wrapper(wrapped)
        self._steps_are_over()
        self._job.latest, wrapped.latest_pass = wrapped, "synced" if wrapper.require_backward_grad_sync else "unsynced"
        if wrapper.module.training:
            self._begin()
        self._batches.forward_starts(inputs, wrapper.module.training, wrapper.require_backward_grad_sync)

    def run_backward(self, loss: Tensor | None, backward: Run) -> None:
        self._steps_are_over()
        self._epochs.note_backward()
        if self._batches.will_sync:
            self._begin()
        self._batches.run_backward(loss, backward)

    def optimizer_steps(self, optimizer: Optimizer) -> None:
        job = self._job
        optimizer = job.stepping.outermost(optimizer)
        if optimizer in self._stepped or not self._leads(optimizer):
            job.stepping.note_writes_since_its_step(optimizer)
            return
        self._stepped.append(optimizer)
        self._batches.steps()
        self._epochs.note_step(together=not self._batches.joined)
        if not self._has_stepped:
            self._has_stepped, job.lines["optimizers"] = True, stack.calling_line()
            job.schedulers = job.stepping.schedulers()
            self._loop.training_starts()
        self._loop.optimizer_steps(optimizer)
        job.step += len(self._stepped) == 1

    def _leads(self, optimizer: Optimizer) -> bool:
        job = self._job
        if job.stepping.leads(optimizer):
            self._begin()  # a sharded job is first seen at a step
            return True
        # Mixed precision by hand steps copies of the parameters.
        steps_copies = not job.optimizers and self._batches.is_complete
        if self._has_let_go or not (steps_copies or holds_any(optimizer, job.parameter_ids)):
            return False
        self._begin()
        if not job.stepping.leads(optimizer) and job.stepping.lead_with(optimizer) and self._has_stepped:
            job.schedulers = job.stepping.schedulers()
            self._stage.drop(lambda kind: kind is LearningRates)  # it would keep the old one's state alive
        return True

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        job = self._job
        if not self.has_begun or self._has_let_go or job.stepping.leads(outer := job.stepping.outermost(optimizer)):
            return
        if job.stepping.note_other(outer, job.epoch, self._loop.progress.count):
            job.name_unwrapped_modules()

    def join_starts(self) -> None:
        if not self._has_let_go:
            self._stage.drop(lambda kind: kind.needs_replicas, "ranks differ by design inside Join")
            self._begin()
            self._batches.join_starts()

    def join_ended(self) -> None:
        if self._batches.joined:
            self._batches.join_ended()
            self._loop.epoch_ended()

    def let_go_of_the_weights(self) -> None:
        """Once the script is done with its wrappers."""
        self._has_let_go, self._stepped = True, []
        self._batches.abandon()
        self._stage.drop(lambda kind: kind.needs_replicas or kind is LearningRates)
        self._job.let_go()

    def end(self) -> None:
        self._batches.abandon()
        self._epochs.settle_accumulation()
        running = self._epochs.running
        self._loop.batches_ended(LEFT)
        if running:
            self._loop.epoch_ended()
