"""Cuts a plain loop into the engine's batches, so that all ranks count the same.

A batch runs up to a backward pass that DDP averages, or else up to an optimizer step: ranks may differ in how often
they fetch, or run passes without averaging. It stays open until the next one begins, since a loop may still update a
queue or average by hand after the step.
"""

from torch import Tensor

from lightning_ddp_guard.core import events
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.frameworks.loop.epochs import Epochs
from lightning_ddp_guard.frameworks.loop.job import LoopJob
from lightning_ddp_guard.taps.training import Run

MAX_WATCHED_PASSES = 64


class Batches:
    def __init__(self, job: LoopJob, stage: GuardedStage, epochs: Epochs) -> None:
        self._job, self._loop, self._bus, self._epochs = job, stage.loop, stage.bus, epochs
        self.joined = False  # inside `Join`, where ranks run different numbers of batches: they all count as one
        self._open = self.is_complete = self._stepped = False
        # The latest batch made a forward pass of a wrapper, or of a sharded model. Some stages begin inside a step.
        self._through_ddp = bool(job.wrapped) and not job.topology.why_no_replicas
        self.will_sync = False
        self._missed_a_backward = False
        self._backwards = 0

    def close(self) -> None:
        """Where a complete batch is audited."""
        if self._open and self.is_complete and not self.joined:
            self._open = False
            self._loop.batch_ended()

    def abandon(self) -> None:
        self._open = False
        self._loop.end_watch()

    def begin(self, inputs: object) -> None:
        """Unless one is under way. `inputs` is None where its forward pass is over."""
        self.close()
        if self._open:
            return
        self._open, self._backwards = True, 0
        self.is_complete = self._stepped = self._through_ddp = self._missed_a_backward = False
        passes = self._job.passes.current()
        parts = [inputs if one.latest is None else one.latest for one in passes] or [inputs]
        for one in passes:
            one.latest = None
        self._loop.batch_starts(None if inputs is None else parts, self._loop.progress.count - self._epochs.first_count)
        self._publish_step(done=False)

    def fetched(self, batch: object) -> None:
        if not self._through_ddp:  # then nothing else tells that a forward pass comes
            self.begin(batch)

    def forward_starts(self, inputs: object, training: bool, syncs: bool) -> None:
        if training:
            self.begin(inputs)
            self._through_ddp = True
        self.will_sync |= syncs  # DDP decides that here, and not in the backward pass

    def run_backward(self, loss: Tensor | None, backward: Run) -> None:
        synced, self.will_sync = self.will_sync or self._job.syncs_gradients, False
        is_over = not self._open or (self._stepped and not self.joined)
        if synced and is_over:
            self.begin(None)
        elif is_over:
            self._missed_a_backward = True
            return
        self._publish_step(done=True)
        self._backwards += 1
        if self._backwards == MAX_WATCHED_PASSES:
            self._loop.take_off_batch_taps()
        if loss is not None:
            self._loop.backward_starts(loss, synced)
        backward()
        self.is_complete |= synced
        self._loop.backward_ends(synced)

    def steps(self) -> None:
        if self._missed_a_backward or not (self._open or self._through_ddp):
            self.begin(None)
        self.is_complete = self._stepped = True

    def join_starts(self) -> None:
        self.begin(())
        self.joined = True

    def join_ended(self) -> None:
        self.joined, self.is_complete = False, True
        self.close()

    def _publish_step(self, done: bool) -> None:
        if self._bus.is_heard(events.TrainingStep):
            self._bus.publish(events.TrainingStep(done))
