"""Turns the passes over training loaders into the engine's epochs."""

from dataclasses import dataclass

from lightning_ddp_guard.core import events
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.frameworks.loop.job import LoopJob
from lightning_ddp_guard.frameworks.loop.passes import Pass

STEPS_TO_MEASURE = 8
STEPS_TO_KNOW = 3
LEFT_EARLY = "break"  # an end of an epoch from which nothing follows for the other ranks


@dataclass
class Epochs:
    job: LoopJob
    stage: GuardedStage
    running: bool = False
    first_count: int = 0  # of the batches before this epoch
    _begun: int = 0
    _steps: int = 0  # of the few over which the accumulation is measured
    _backwards: int = 0  # since the last step

    def note_backward(self) -> None:
        self._backwards += 1

    def note_step(self, together: bool) -> None:
        """`together`: the other ranks take this step too."""
        passes = self.job.passes
        if new := passes.take_new_epoch():
            self.end(LEFT_EARLY, together)
            self._begin(new, together)
        self._measure_accumulation(min(passes.epoch[0].fetched, self._backwards) if passes.epoch else self._backwards)
        self._backwards = 0
        for one in passes.epoch:
            one.fetched = one.backwards = 0

    def _measure_accumulation(self, batches: int) -> None:
        """The first step may come early or count a prefetched batch, and the last of an epoch may be short."""
        if batches and self._steps < STEPS_TO_MEASURE:
            self._steps += 1
            known = self.job.limits.accumulation if self._steps > 2 else 1
            self.job.limits = self.job.limits._replace(accumulation=max(known, batches))
            if self._steps == STEPS_TO_KNOW:
                self.settle_accumulation()

    def settle_accumulation(self) -> None:
        if self._steps and not self.job.limits.accumulation_is_known:
            self.job.limits = self.job.limits._replace(accumulation_is_known=True)
            self.stage.loop.describe_run()

    def _begin(self, passes: list[Pass], together: bool) -> None:
        job, before = self.job, [one.loader for one in self.job.passes.epoch]
        job.passes.epoch, job.epoch, self._begun, self.running = passes, self._begun, self._begun + 1, True
        job.lines |= {"training loaders": passes[0].made_at, "epoch": passes[0].line}
        self.stage.loop.epoch_starts(new_loaders=together and not before)
        for one in passes:
            early, one.early = one.early or [], None
            for batch in early:
                self.deliver(one, batch)
        if passes[0].ran_out:
            self.end(LEFT_EARLY, together)

    def deliver(self, source: Pass, batch: object) -> None:
        if self.running and self.stage.bus.is_heard(events.BatchDelivered):
            self.stage.bus.publish(events.BatchDelivered(batch, self.job.passes.epoch.index(source)))

    def end(self, how: str, together: bool) -> None:
        if self.running:
            self.running, self.first_count = False, self.stage.loop.progress.count
            self.stage.loop.batches_ended(how)
            if together:
                self.stage.loop.epoch_ended()
