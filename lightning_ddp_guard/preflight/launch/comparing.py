"""A child that records a few steps on a rank, or replays them in one process."""

from collections.abc import Callable
from typing import NoReturn

from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, namespace_of
from lightning_ddp_guard.preflight.launch.cutting import Length, LoopCutter, Pace
from lightning_ddp_guard.preflight.launch.trainer import drop_callbacks, prepare_for_parity
from lightning_ddp_guard.preflight.record import randomness
from lightning_ddp_guard.preflight.record.callback import RecordingCallback
from lightning_ddp_guard.preflight.record.failure import Failure
from lightning_ddp_guard.preflight.record.loop import LoopRecorder
from lightning_ddp_guard.preflight.record.printed import Printed
from lightning_ddp_guard.preflight.record.recorder import RankRecorder
from lightning_ddp_guard.preflight.record.recording import Recording
from lightning_ddp_guard.preflight.record.records import ProcessRecord, ProcessSpec
from lightning_ddp_guard.preflight.record.replayer import OneProcessReplayer

_WRITE_FILES_OR_END_THE_RUN = (
    *("Checkpoint", "EarlyStopping", "Timer", "BatchSizeFinder", "LearningRateFinder"),
    *("DeviceStatsMonitor", "ThroughputMonitor", "LearningRateMonitor", "BasePredictionWriter"),
)


class Comparing:
    def __init__(
        self, spec: ProcessSpec, switched_off: set[str], report: Callable[[ProcessRecord | Failure], NoReturn]
    ) -> None:
        randomness.switch_off_dropout_functions()
        self._spec, self._report = spec, report
        self._recording = recording = Recording(spec, report)
        recording.record.switched_off = switched_off
        self._loop_taps = recording.taps.nested()
        steps = len(spec.run.recorded[0].fetched) if spec.run.recorded else spec.run.steps
        pace = Pace(spec, Length(1, steps, spec.run.validation_batches))
        LoopCutter(spec, self._loop_taps, pace, spec.run.cuts_loaders, self.finish)
        self._driver: LoopRecorder | RecordingCallback = LoopRecorder(recording, self._loop_taps)
        Printed(recording.record, lambda: self._driver.moment)

    def trainer_is_made(self, trainer: Trainer, asked: dict[str, object]) -> None:
        self._loop_taps.remove()
        self._recording.follows_draws, self._recording.record.has_trainer = False, True
        prepare_for_parity(namespace_of(trainer), trainer, asked, self._spec, self._recording.record)

    def fit_begins(self, trainer: Trainer, arguments: dict[str, object]) -> None:
        self._driver = (OneProcessReplayer if self._spec.run.recorded else RankRecorder)(self._recording)
        self._driver.attach(trainer)
        drop_callbacks(trainer, _WRITE_FILES_OR_END_THE_RUN)
        trainer.save_checkpoint = lambda *_, **__: None  # type: ignore[method-assign]

    def fails(self, failure: Failure) -> NoReturn:
        if self._recording.is_complete:
            self._recording.finish()
        self._report(failure)

    def finish(self) -> NoReturn:
        if isinstance(self._driver, LoopRecorder):
            if not self._recording.record.steps:
                self._report(Failure("ended without calling Trainer.fit or taking an optimizer step"))
            self._driver.steps_are_over()
        self._recording.finish()
