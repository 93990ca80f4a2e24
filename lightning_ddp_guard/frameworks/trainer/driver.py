"""Drives the engine through one stage of a Trainer, from `setup` to `teardown` or to an exception."""

from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import OnRequest
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.core.job import SavedState
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.frameworks import layout
from lightning_ddp_guard.frameworks.trainer import ending, last_checkpoint, launchers, loggers, logs, topology
from lightning_ddp_guard.frameworks.trainer.controls import TrainerControls
from lightning_ddp_guard.frameworks.trainer.hooks import STATE_KEY, Checkpoint, Hooks
from lightning_ddp_guard.frameworks.trainer.job import TrainerJob
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes
from lightning_ddp_guard.frameworks.trainer.sources import EventSources
from lightning_ddp_guard.report import files, run, terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.for_parent import ReportForParent
from lightning_ddp_guard.report.live import LiveReport
from lightning_ddp_guard.taps import meshes
from lightning_ddp_guard.taps.patches import Call
from lightning_ddp_guard.taps.tap import Taps

# After these, a checkpoint of rank 0 must not replace a good one.
_SPOILS_WEIGHTS = ("diverged-weights", "diverged-optimizer", "unsynced-gradients", "non-finite-loss")

# Kept beside each Trainer, so that a copy of it holds nothing of the guard's.
RUNNING: dict[Trainer, "TrainerDriver"] = {}
_reports: WeakKeyDictionary[Trainer, Report] = WeakKeyDictionary()
_last_states: WeakKeyDictionary[Trainer, SavedState] = WeakKeyDictionary()


def add_last_state(trainer: Trainer | None, checkpoint: Checkpoint) -> None:
    """For a checkpoint that is saved after the fit has ended."""
    if "optimizer_states" in checkpoint and trainer is not None and trainer in _last_states:
        checkpoint.setdefault(STATE_KEY, _last_states[trainer])


class TrainerDriver:
    def __init__(self, trainer: Trainer, plan: Plan, for_parent: Sequence[ReportForParent]) -> None:
        self._trainer, self._in_child = trainer, launchers.runs_in_child(trainer)
        self._failed = False
        self.job, self.controls = TrainerJob(trainer), TrainerControls(trainer)
        document = self._report_so_far(for_parent[0])
        for parent in for_parent:
            parent.report = document
        hands_back = for_parent if self._in_child and trainer.local_rank == 0 else ()
        report = LiveReport(document, plan.options.report_dir or "", trainer.is_global_zero, hands_back)
        self._loggers = loggers.Loggers(trainer, report.say)
        self.stage = GuardedStage(self, plan, report)
        self._sources = EventSources(trainer, self.controls.logs, self.stage.bus.publish)
        RUNNING[trainer] = self
        self.stage.taps.defer(RUNNING.pop, trainer)
        try:
            self._attach(self.stage.taps)
        except Unavailable as missing:
            report.note_checks_off(str(missing))
            self.stage.close()

    def _attach(self, taps: Taps) -> None:
        self._hooks = Hooks(self._trainer, self.job, self.stage.loop, taps, self._end)
        taps.instead(
            self._trainer.strategy, "setup", lambda call, *args: self._minding_errors(self._set_up, call, *args)
        )
        with suppress(Unavailable):
            taps.instead(self._trainer, "_run_stage", self._minding_errors)
        with suppress(Unavailable, ImportError):
            logs.remember_lines(self._trainer, taps)
        if topology.mesh_of(self._trainer):
            meshes.follow_sharding(taps)

    def _report_so_far(self, earlier_child: ReportForParent) -> Report:
        """One report covers every stage of a Trainer, also where each runs in new child processes."""
        launch = launchers.trainer_mark(self._trainer) if self._in_child else None
        report = _reports.get(self._trainer)
        if report is None and self._in_child and (earlier := earlier_child.read()):
            report = earlier if earlier.sections["run"].get("launch") == launch else None
        if report is None:
            report = run.new_report(self.job.topology.world_size)
        facts = report.sections["run"]
        facts.update(
            {"launch": launch} if launch else {}, stages=[*facts["stages"], self.job.stage][-20:], stopped_by=[]
        )
        report.sections.pop("exception", None)
        report.sections["status"] = "running"
        _reports[self._trainer] = report
        return report

    # What the engine asks of a driver.

    def provide(self, kind: type[OnRequest], taps: Taps) -> None:
        self._sources.by_kind[kind](taps)

    def default_report_folder(self) -> str:
        """`trainer.log_dir` without its broadcast. Only rank 0's answer is right."""
        trainer = self._trainer
        logger = trainer.loggers[0] if trainer.loggers and trainer.is_global_zero else None
        versioned = isinstance(logger, classes("loggers.TensorBoardLogger") + classes("loggers.CSVLogger"))
        root = getattr(logger, "log_dir" if versioned else "save_dir", None) or trainer.default_root_dir
        return files.inside(str(root), "ddp_guard")

    def tell_loggers(self, report: Report, news: Sequence[Finding]) -> None:
        self._loggers.tell(report, news)

    def kill_other_ranks(self) -> None:
        launchers.kill_launched_ranks(self._trainer)

    # The start and the end.

    def _set_up(self, set_up_strategy: Call, *args: object) -> None:
        taps = self.stage.taps
        taps.contain(self._begin)()
        set_up_strategy(*args)
        taps.contain(self._hooks.attach_to_loops)()
        taps.contain(self.stage.loop.model_wrapped)()

    def _begin(self) -> None:
        self.job.read_the_model()
        if name := loggers.name_of_the_run(self._trainer):
            self.stage.report.document.sections["run"]["logger"] = name
        self.stage.begin()
        if self.job.topology.why_no_replicas or self.job.topology.is_unsynced:
            layout.give_up_on_a_pipeline(self.stage)

    def _minding_errors(self, call: Call, /, *args: object) -> object:
        """Spawned and forked ranks get no `on_exception`, so errors are caught here."""
        try:
            return call(*args)
        except BaseException as error:
            if isinstance(error, DDPGuardError) and self.stage.loop.progress.count and self._all_ranks_have_stopped():
                last_checkpoint.save(self._trainer, self.stage, self.job.step > self._hooks.first_step)
            replacement = None if ending.is_tuner_exit(error) else self._share(error)
            if self._in_child and self._failed:
                self._close()
            if replacement is not None:
                raise replacement from None
            if isinstance(error, DDPGuardError):
                error.__traceback__ = None  # the frames of the loop and the guard say nothing of the fault
            raise

    def _all_ranks_have_stopped(self) -> bool:
        """After a watchdog's verdict, some rank is stuck."""
        return self.stage.report.has_stopped and not (self._failed or self.stage.peers.ended_by_watchdog)

    def _share(self, error: BaseException) -> DDPGuardError | None:
        first_time, self._failed = not self._failed, True
        return self.stage.share_error(error) if first_time else None

    def _end(self, error: BaseException | None) -> None:
        self._close() if error is None else self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Ahead of the callbacks that save a checkpoint in `on_exception`."""
        if (replacement := self._share(error)) is not None:
            ending.raise_after_teardown(self._trainer.strategy, replacement)
        self._let_go()
        stopped = isinstance(error, DDPGuardError)
        found = self.stage.report.document.findings
        spoilt = stopped and any(finding.rule in _SPOILS_WEIGHTS and finding.at_least("error") for finding in found)
        save = not (spoilt or self.stage.peers.ended_by_watchdog)
        if stopped:
            error.__traceback__ = None
            self._tell_this_node(error)
            self._close()
        ending.around_exception_checkpoints(self._trainer, save, then=self._close)

    def _tell_this_node(self, error: BaseException) -> None:
        """A node without rank 0 may have a log of its own, which would otherwise end without a word."""
        if self._trainer.local_rank == 0 and not self._trainer.is_global_zero:
            terminal.show(terminal.remark(f"stopped, as rank 0 reports: {error}"))

    def _let_go(self) -> None:
        if self.stage.loop.progress.count and RUNNING.get(self._trainer) is self:
            _last_states[self._trainer] = self.stage.loop.state()
        self.stage.taps.remove()

    def _close(self) -> None:
        self._let_go()
        self.stage.close()
