"""A child that runs the whole job under the guard, cut short."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NoReturn

from lightning_ddp_guard import watching
from lightning_ddp_guard.checks.batchnorm.judges import LocalLayers
from lightning_ddp_guard.checks.hangs.rules import StalledRank
from lightning_ddp_guard.checks.scaling.judges.rates import Rates
from lightning_ddp_guard.checks.scaling.judges.sizes import ScheduleLengths
from lightning_ddp_guard.core import options
from lightning_ddp_guard.core.judge import JUDGES, Outcome, Settings
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.controls import TrainerControls
from lightning_ddp_guard.frameworks.trainer.namespaces import Callback, LightningModule, Trainer
from lightning_ddp_guard.preflight.launch.cutting import SHORTEST, LoopCutter, Pace
from lightning_ddp_guard.preflight.launch.laptop.world import World
from lightning_ddp_guard.preflight.launch.trainer import drop_callbacks
from lightning_ddp_guard.preflight.record.failure import Failure
from lightning_ddp_guard.preflight.record.rehearsals import Judged, RehearsalSpec, Rehearsed
from lightning_ddp_guard.preflight.record.resume import ContinuationRecorder
from lightning_ddp_guard.taps.tap import strict_taps

SECONDS_TO_HANG = 3.0
SECONDS_TO_STALL = 30  # asleep, while other ranks wait
SMALL_MODEL = 1_000_000  # parameters
_NEED_A_GPU_OR_A_CLOCK = ("Timer", "BatchSizeFinder", "LearningRateFinder", "DeviceStatsMonitor", "ThroughputMonitor")


class Rehearsing:
    def __init__(self, spec: RehearsalSpec, world: World, report: Callable[[Rehearsed], NoReturn]) -> None:
        self._spec, self._world, self._report = spec, world, report
        self._result, self._pace, self._loop_taps = Rehearsed(spec.rank), Pace(spec), strict_taps()
        self._stage: GuardedStage | None = None
        self._continuation: ContinuationRecorder | None = None
        self._cut: LoopCutter | _EpochCutter
        self._cut = LoopCutter(spec, self._loop_taps, self._pace, spec.rehearsal.cuts_loaders, self.finish)
        given = {"hang_timeout": SECONDS_TO_HANG, **spec.rehearsal.options}
        options.OVERRIDES.update(given, fail_on="never", on_hang="report", report_dir=str(spec.folder / "report"))
        watching.turn_on({}, spec.rehearsal.reference)
        strict_taps().before(GuardedStage, "begin", self._stage_begins)
        for kind in (Rates, LocalLayers, ScheduleLengths):
            self._keep_what_is_judged(kind)
        threading.Thread(target=self._watch_for_a_hang, daemon=True).start()

    def _stage_begins(self, stage: GuardedStage, /, **_: object) -> None:
        self._stage = stage

    def _keep_what_is_judged(self, kind: type[Record]) -> None:
        judge, judged = JUDGES[kind], self._result.judged

        def decide(records: Sequence[Record], settings: Settings) -> Iterable[Outcome]:
            earlier = judged.get(kind.__name__)
            if earlier is None or kind is not LocalLayers or any(getattr(record, "count", 0) for record in records):
                portable = None if callable(getattr(settings.arguments, "rule", None)) else settings
                judged[kind.__name__] = Judged(earlier.first if earlier else records, records, portable)
            if kind is Rates and self._spec.rehearsal.only_the_rates:
                self._hand_in()
            return judge.decide(records, settings)

        JUDGES[kind] = replace(judge, decide=decide)

    def _watch_for_a_hang(self) -> None:
        """The guard only reports here, since its errors must not keep the other rules from their turn."""
        used: deque[float] = deque(maxlen=10 * SECONDS_TO_STALL)
        while not self._result.hung:
            time.sleep(0.1)
            used.append(time.process_time())
            findings = list(self._stage.report.document.findings) if self._stage else []
            sleeps = len(used) == used.maxlen and used[-1] - used[0] < 0.2 * SECONDS_TO_STALL
            stalls = sleeps and any(finding.covers(StalledRank.id, f"rank {self._spec.rank}") for finding in findings)
            self._result.hung = stalls or any(f.severity == "error" and _ends_in_a_hang(f.rule) for f in findings)
        self._hand_in()

    def trainer_is_made(self, trainer: Trainer, asked: dict[str, object]) -> None:
        self._loop_taps.remove()
        self._result.has_trainer = True

    def fit_begins(self, trainer: Trainer, arguments: dict[str, object]) -> None:
        drop_callbacks(trainer, _NEED_A_GPU_OR_A_CLOCK)
        self._cut = _EpochCutter(self._pace, self._result)
        internals.callbacks_of(trainer).insert(0, self._cut)
        if not self._spec.rehearsal.only_the_rates:
            self._continuation = ContinuationRecorder(self._spec, self._hand_in)
            self._continuation.attach(trainer)
        if unbroken := self._spec.rehearsal.unbroken:
            arguments |= {"ckpt_path": unbroken[0].checkpoint, **internals.to_load_everything(trainer)}

    def fails(self, failure: Failure) -> NoReturn:
        self._result.failure = failure
        self._hand_in()

    def finish(self) -> NoReturn:
        if not (self._cut.steps or self._result.has_trainer):
            self.fails(Failure("ended without calling Trainer.fit or taking an optimizer step"))
        if self._stage is None:
            self.fails(Failure("made no process group, so it does not train on several ranks"))
        if watching.session is not None:
            watching.session.end(None)
        self._hand_in()

    def _hand_in(self) -> NoReturn:
        result, stage = self._result, self._stage
        result.declared_ranks, result.steps, result.epochs = self._world.declared, self._cut.steps, self._cut.epochs
        result.epochs_are_made_up |= isinstance(self._cut, LoopCutter) and self._cut.cut_a_stream
        result.is_slow = self._pace.length == SHORTEST
        if stage is not None:
            result.report, result.rates_at = copy.deepcopy(stage.report.document), stage.job.line_of("optimizers")
            result.ranks_a_batch = len(stage.job.topology.batch)
            result.ignored, result.matched = stage.plan.options.ignore, frozenset(options.MATCHED)
        if self._continuation and self._continuation.is_complete:
            result.continuation = self._continuation.seen
        self._report(result)


def _ends_in_a_hang(rule: str) -> bool:
    """Uneven batches are known ahead, and the steps up to their hang are evidence for other rules."""
    return RULES[rule].family == StalledRank.family and rule != "uneven-batches"


class _EpochCutter(Callback):
    """The Trainer's lengths stay as they are, and so does every schedule."""

    def __init__(self, pace: Pace, result: Rehearsed) -> None:
        self._pace, self._result = pace, result
        self.steps = self.epochs = self._batches = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        most = 16 if sum(tensor.numel() for tensor in pl_module.parameters()) < SMALL_MODEL else 2
        asked = trainer.limit_val_batches
        trainer.limit_val_batches = min(asked, most) if type(asked) is int else most if asked else 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, index: int, *_: object
    ) -> None:
        window, self._batches = trainer.accumulate_grad_batches, self._batches + 1
        if self._batches == 1 and not self.epochs:
            self._pace.step_begins()
        if (
            self._batches >= self._pace.length.steps * window
            and (index + 1) % window == 0
            and not trainer.is_last_batch
        ):
            self._result.epochs_are_made_up |= 0 <= trainer.max_steps * window <= trainer.num_training_batches
            TrainerControls(trainer).end_epoch_after_this_batch()
            trainer.val_check_batch = index + 1

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if self._batches % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.steps += 1
            self._pace.step_ended()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epochs, self._batches = self.epochs + 1, 0
        trainer.should_stop |= self.epochs >= self._pace.length.epochs
