"""One stage under the guard, from `setup` to `teardown` or to an exception."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_ddp_guard.compat import loops
from lightning_ddp_guard.compat.patches import Unavailable
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.report import files
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.runtime import ending, summary
from lightning_ddp_guard.runtime.auditor import Auditor
from lightning_ddp_guard.runtime.check import SETUP
from lightning_ddp_guard.runtime.hooks import STATE_KEY, Hooks
from lightning_ddp_guard.runtime.ledger import Ledger, stamped
from lightning_ddp_guard.runtime.plan import Plan
from lightning_ddp_guard.runtime.pulse import Pulse
from lightning_ddp_guard.runtime.run import Run
from lightning_ddp_guard.runtime.schedule import Schedule
from lightning_ddp_guard.runtime.team import Alone, Team

REPORT_ATTRIBUTE = "_ddp_guard_report"
STATE_ATTRIBUTE = "_ddp_guard_state"
# After these, a checkpoint of rank 0 must not replace a good one.
_SPOILS_WEIGHTS = ("diverged-weights", "diverged-optimizer", "unsynced-gradients", "non-finite-loss")


def is_guarded(trainer: Any) -> bool:
    return any(isinstance(callback, Hooks) for callback in trainer.callbacks)


def add_last_state(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """For a checkpoint that is saved after the fit has ended."""
    if "optimizer_states" in checkpoint and (state := getattr(trainer, STATE_ATTRIBUTE, None)):
        checkpoint.setdefault(STATE_KEY, state)


class Session:
    def __init__(self, trainer: Any, plan: Plan) -> None:
        self.trainer, self.plan = trainer, plan
        self.run = run = Run(trainer, plan.options.every_n_steps)
        self._in_child = loops.runs_in_child(trainer)
        report = self._report_so_far()
        for handoff in plan.handoffs:
            handoff.report = report
        handoffs = plan.handoffs if self._in_child and trainer.local_rank == 0 else []
        self.ledger = Ledger(report, plan.options.report_dir or "", run.rank == 0, handoffs)
        self.team = Team(run, self.ledger, plan.options.hang_timeout) if run.world_size > 1 else Alone()
        self.auditor = run.auditor = Auditor(run, self.ledger, self.team)
        self._hooks = Hooks(run, self)
        self._failed = self._closed = False
        loops.insert_first(trainer, self._hooks)
        run.patches.wrap(trainer.strategy, "setup", self._set_up_model)
        with suppress(Unavailable):
            loops.around_stage(trainer, run.patches, self._minding_errors)

    def _report_so_far(self) -> Report:
        """One report covers every stage of a Trainer. Child processes find the earlier stages in the handoff."""
        launch = loops.trainer_mark(self.trainer) if self._in_child else None
        report = getattr(self.trainer, REPORT_ATTRIBUTE, None)
        if report is None and self._in_child and (earlier := self.plan.handoffs[0].read()):
            report = earlier if earlier.sections["run"].get("launch") == launch else None
        if report is None:
            report = Report(self.run.world_size, sections={"run": {"id": uuid.uuid4().hex[:12], "stages": []}})
        facts = report.sections["run"]
        facts.update(
            {"launch": launch} if launch else {},
            stages=[*facts["stages"], self.run.stage][-20:],
            stopped_by=[],
        )
        report.sections.pop("exception", None)
        setattr(self.trainer, REPORT_ATTRIBUTE, report)
        return report

    def _set_up_model(self, original: Callable[..., None], *args: Any) -> None:
        def steps() -> None:
            with self.run.meter:
                self._meet()
                self.auditor.dispatch("attach")
                self.auditor.audit(SETUP)
            original(*args)
            with self.run.meter:
                self._hooks.attach()
                self.auditor.dispatch("model_wrapped")

        self._minding_errors(steps)

    def _meet(self) -> None:
        plan, ledger = self.plan, self.ledger
        ledger.folder = ledger.folder or self._default_folder()
        self._mark_unseen(plan)
        verdict = self.team.roll_call(plan.terms(), self._agree, self._triage)
        if verdict is None:
            return
        ledger.folder = plan.options.report_dir or verdict["folder"]
        ledger.report.sections["run"]["id"] = verdict["id"]
        self.plan = plan = plan.under(verdict["terms"])
        self.run.schedule = Schedule(plan.options.every_n_steps)
        if isinstance(self.team, Team):
            self.team.heartbeat.hang_timeout = plan.options.hang_timeout
        self.auditor.enlist(plan.checks_for(self.run)[0])
        ledger.write()

    def _default_folder(self) -> str:
        root = loops.log_folder(self.trainer) if self.run.rank == 0 else self.trainer.default_root_dir
        return files.inside(root, "ddp_guard")

    def _mark_unseen(self, plan: Plan) -> None:
        marks = plan.checks_for(self.run)[1]
        self.ledger.enter((), [mark for mark in marks if mark[0] not in self.ledger.report.checks])

    def _agree(self, terms: list[dict[str, Any]]) -> dict[str, Any]:
        if odd := [rank for rank, theirs in enumerate(terms) if theirs != terms[0]]:
            self.ledger.say(
                f"warning: the guard has other options on {ranks.named(odd)}."
                " Rank 0's apply, to the checks that every rank has."
            )
        common = {name: options for name, options in terms[0].items() if all(name in t for t in terms)}
        return {"terms": common, "folder": self.ledger.folder, "id": self.ledger.report.sections["run"]["id"]}

    def _triage(self, pulses: dict[int, Pulse]) -> tuple[list[Finding], list[Finding]]:
        """On the watchdog's thread."""
        findings, fatal = [], []
        for check in list(self.auditor.checks.values()):
            for alarm in self.auditor.triage(check, pulses):
                finding = stamped(alarm.finding, self.trainer, self.run.stage)
                if not check.options.ignores(finding.rule, finding.subject):
                    findings.append(finding)
                    ends = check.options.fails(finding) if alarm.fatal is None else alarm.fatal
                    fatal += [finding] if ends and check.options.fail_on != "never" else []
        return findings, fatal

    def _minding_errors(self, original: Callable[[], Any]) -> Any:
        """Spawned and forked ranks get no `on_exception`, so errors are caught here."""
        try:
            return original()
        except BaseException as error:
            replacement = None if loops.is_tuner_exit(error) else self._share(error)
            if self._in_child and self._failed:
                self.close()
            if replacement is not None:
                raise replacement from None
            raise

    def _share(self, error: BaseException) -> DDPGuardError | None:
        first_time, self._failed = not self._failed, True
        return ending.share_error(self.team, error) if first_time and isinstance(self.team, Team) else None

    def fail(self, error: BaseException) -> None:
        """From `on_exception`, ahead of the callbacks that save a checkpoint there."""
        if (replacement := self._share(error)) is not None:
            ending.raise_after_teardown(self.trainer.strategy, replacement)
        self._release()
        apart = isinstance(self.team, Team) and bool(self.team.watchdog.fatal)
        spoilt = isinstance(error, DDPGuardError) and any(
            finding.rule in _SPOILS_WEIGHTS and finding.at_least("error") for finding in self.ledger.report.findings
        )
        if apart or spoilt:
            ending.skip_exception_checkpoints(self.trainer)
        if isinstance(error, DDPGuardError):
            self.close()
        else:
            ending.after_exception_checkpoints(self.trainer, self.close)

    def _release(self) -> None:
        if self.run.count and self._hooks in self.trainer.callbacks:
            setattr(self.trainer, STATE_ATTRIBUTE, self._hooks.state())
        self._hooks.detach()
        self.run.patches.undo()
        self.trainer.callbacks = [c for c in self.trainer.callbacks if c is not self._hooks]

    def close(self) -> None:
        if self._closed:
            return
        self._closed, run, ledger = True, self.run, self.ledger
        self._release()
        run.position.ending = run.position.ending or "finished"
        self.team.close()
        ledger.note("cost", summary.add_cost(run.noted("cost", {}), run.meter.totals(run.schedule)))
        if not ledger.folder:
            return  # it failed before there was anything to report
        written = ledger.write(page=True)
        loud = any(finding.at_least("warning") for finding in ledger.report.findings)
        if loud or (run.world_size > 1 and self._hooks.has_run):
            ledger.log_counts(self.trainer)
            ledger.say(summary.closing_line(ledger.report, ledger.path if written else None))
