"""The guard on one process group, from its making to its end."""

import os
import sys
import threading
from collections.abc import Callable

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.engine.roster import failure_from
from lightning_ddp_guard.frameworks.loop import callers
from lightning_ddp_guard.frameworks.loop.stages import Stages
from lightning_ddp_guard.frameworks.loop.starts import Starts
from lightning_ddp_guard.taps import endings, stack
from lightning_ddp_guard.taps.loaders import Loader
from lightning_ddp_guard.taps.patches import Call
from lightning_ddp_guard.taps.tap import Account, Meter, Taps
from lightning_ddp_guard.taps.training import Run, tap_training


class Session:
    """It hears the thread that made the latest wrapper, and neither a prefetching thread nor a forked worker."""

    def __init__(self, plan: Callable[[], Plan]) -> None:
        self._taps = taps = Taps(Account(Meter(), self._crash))
        self._stages = Stages(plan, taps.account)
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._exit: SystemExit | None = None
        try:
            self._attach(taps)
        except BaseException:
            taps.remove()
            raise

    def _attach(self, taps: Taps) -> None:
        self._starts = Starts(self._stages, taps, taps.add(self._wrapper_died))
        tap_training(taps, lambda: self if self._is_heard() else None)
        taps.around(DistributedDataParallel, "__init__", self._wraps)
        taps.before(sys, "exit", self._exits)
        endings.before_the_group_is_destroyed(taps, self.end)
        endings.before_the_process_ends(taps, self.end)
        taps.contain(self._starts.group_is_made)()

    @property
    def meter(self) -> Meter:
        return self._taps.account.meter

    def _is_heard(self) -> bool:
        return threading.get_ident() == self._thread and os.getpid() == self._process

    def _wraps(self, init: Call, /, wrapper: DistributedDataParallel, *args: object, **kwargs: object) -> None:
        self._thread = threading.get_ident()
        self._starts.wraps(init, wrapper, *args, **kwargs)

    def _wrapper_died(self) -> None:
        """The script may want the memory for something else."""
        training, driver = self._starts.training, self._stages.current
        if training and driver and self._is_heard() and not driver.stage.loop.progress.round[0]:
            if driver.job.wrapped and not driver.job.wrappers:
                training.let_go_of_the_weights()

    # What torch's seams tell.

    def iterates(self, loader: Loader, make_iterator: Run) -> None:
        if callers.loads_for_all_ranks():
            return
        self._starts.iterates(loader)
        self._starts.passes.begin(loader, make_iterator())

    def fetches(self, iterator: object, fetch: Run) -> None:
        passes, training, driver = self._starts.passes, self._starts.training, self._stages.current
        if (source := passes.of(iterator)) and training:
            training.before_fetch(source)
        if driver:  # a rank that evaluates alone is not stalled
            driver.stage.loop.move("the loader")
        if source is None:
            return
        try:
            batch = training.fetch(source, fetch) if training else fetch()
        except StopIteration:
            passes.note_end(source)
            if training:
                training.ran_out(source)
        else:
            passes.note_batch(source, batch)
            if training:
                training.fetched(source, batch)

    def forward_starts(self, wrapper: DistributedDataParallel, inputs: object) -> None:
        if training := self._starts.training:
            training.forward_starts(wrapper, inputs)

    def runs_backward(self, loss: Tensor | None, backward: Run) -> None:
        self._exit = None  # the script caught it
        self._starts.passes.note_backward()
        if training := self._starts.training:
            training.run_backward(loss, backward)

    def optimizer_steps(self, optimizer: Optimizer) -> None:
        self._starts.steps_without_ddp(optimizer)
        if training := self._starts.training:
            training.optimizer_steps(optimizer)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if training := self._starts.training:
            training.optimizer_stepped(optimizer)

    def join_starts(self) -> None:
        if training := self._starts.training:
            training.join_starts()

    def join_ended(self) -> None:
        if training := self._starts.training:
            training.join_ended()

    # The end.

    def _exits(self, status: object = None) -> None:
        if self._is_heard() and (driver := self._stages.current):
            self._exit = SystemExit(status) if status else None
            driver.job.terminating |= stack.in_signal_handler()

    def end(self, error: BaseException | None) -> None:
        if os.getpid() != self._process:
            return
        try:
            if (driver := self._stages.current) and (error := error or self._exit):
                driver.stage.share_error(error)
            elif driver:
                if training := self._starts.training:
                    training.end()
                driver.stage.loop.training_ends()
        finally:
            self.close()

    def close(self, writes: bool = True) -> None:
        self._taps.remove()
        self._starts.training = None
        if os.getpid() == self._process:
            self._stages.close(writes)

    def _crash(self, error: Exception) -> None:
        if isinstance(error, DDPGuardError):
            self.close()
            raise error.with_traceback(None) from None  # the guard's frames say nothing of the fault
        _, reason = failure_from(error, 0)
        if driver := self._stages.current:
            driver.stage.taps.account.on_error(error)
        else:
            self._stages.report.say(f"warning: the guard crashed ({reason}). The job goes on.")
        self._starts.training = None
