"""One stage under the guard: setting it up with the other ranks, and closing it."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from lightning_ddp_guard.core import config, ranks
from lightning_ddp_guard.core.events import OnRequest, Point
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.core.job import Controls, Job
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.core.status import Progress, Wait
from lightning_ddp_guard.engine import summary
from lightning_ddp_guard.engine.auditor import Auditor
from lightning_ddp_guard.engine.bus import EventBus
from lightning_ddp_guard.engine.cost import Cost
from lightning_ddp_guard.engine.loop import Loop
from lightning_ddp_guard.engine.observer import Context, Participant
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.engine.roster import Roster, failure_from
from lightning_ddp_guard.engine.schedule import Schedule
from lightning_ddp_guard.peers import codec
from lightning_ddp_guard.peers.group import Alone, Peers
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.live import LiveReport
from lightning_ddp_guard.taps.tap import Account, Taps

_warned: set[str] = set()


class Driver(Protocol):
    """What the engine needs from a framework. In return the driver calls `GuardedStage.loop` as things happen."""

    @property
    def job(self) -> Job: ...
    @property
    def controls(self) -> Controls: ...

    def provide(self, kind: type[OnRequest], taps: Taps) -> None:
        """Publish such events until `taps` come off, or raise `Unavailable`."""

    def default_report_folder(self) -> str: ...
    def tell_loggers(self, report: Report, news: Sequence[Finding]) -> None:
        """The counts so far, and these findings. On any thread."""

    def kill_other_ranks(self) -> None:
        """Those that this process started."""


class Terms(Frozen):
    """What a rank proposes at the roll call, and what all agree on."""

    options: Mapping[str, Options]
    folder: str
    run_id: str
    hosts: Mapping[str, str]  # by ranks; a proposal has its own alone


class GuardedStage:
    """Make it before a barrier of the job's own, and call `begin` after that, before DDP wraps the model."""

    def __init__(self, driver: Driver, plan: Plan, report: LiveReport) -> None:
        self._driver, self.plan, self.report = driver, plan, report
        self.job = job = driver.job
        self.cost, self._progress = Cost(), Progress(job.stage)
        self.taps = Taps(Account(self.cost.meter, self._crash))  # the driver's own go here too
        self.bus = EventBus(driver.provide, self.taps)
        self._roster = Roster(job.topology.rank, self.taps)
        self.peers: Alone | Peers = Alone()
        if job.topology.world_size > 1:
            self.peers = Peers(
                job, self._progress, report, self.taps, plan.options.hang_timeout, driver.kill_other_ranks
            )
        self._auditor = Auditor(job, self._progress, self._roster, self.peers, report, self.cost)
        self.loop = Loop(job, self._progress, self.bus, self._auditor, self._roster, self.peers, report)
        self._crashed = self._closed = False
        report.on_news = partial(driver.tell_loggers, report.document)

    def begin(self, writes: bool = True) -> None:
        """Without `writes`, the report waits for a finding or for the end."""
        report, own_folder = self.report, self.plan.options.report_dir
        report.folder = report.folder or self._driver.default_report_folder()
        report.note("status", "running")
        report.waits_for_a_finding = isinstance(self.peers, Alone) and not (
            own_folder or self.job.topology.why_no_peers
        )
        self._name_misspelt_variables()
        marks = self.plan.marks_without_evidence(self.job)
        report.enter((), [mark for mark in marks if mark[0] not in report.document.checks])
        proposal = Terms(
            self.plan.terms(), report.folder, report.document.sections["run"]["id"], {"": socket.gethostname()}
        )
        if (verdict := self.peers.roll_call(codec.encode(proposal), self._agree)) is None:
            return
        terms = codec.decode(verdict, Terms)
        report.folder, report.document.sections["run"]["id"] = own_folder or terms.folder, terms.run_id
        report.note("hosts", dict(terms.hosts))
        plan = self.plan.under(terms.options)
        self._auditor.schedule = Schedule(plan.options.every_n_steps)
        for kind, settings in plan.participants(self.job):
            self._roster.enlist(kind, settings, partial(self._make, kind, settings))
        self.peers.begin(plan.options.hang_timeout, self._auditor.diagnose, self._auditor.judge_late)
        if writes:
            report.write()
        self._auditor.agree_on_repairs()
        self._auditor.audit(Point.SETUP, Wait.AS_THE_JOB_WOULD)

    def _agree(self, texts: list[str]) -> str:
        first, *_ = proposals = [codec.decode(text, Terms) for text in texts]
        if odd := [rank for rank, theirs in enumerate(proposals) if theirs.options != first.options]:
            self.report.say(
                f"warning: the guard has other options on {ranks.named(odd)}."
                " Rank 0's apply, to the checks that every rank has."
            )
        common = {name: o for name, o in first.options.items() if all(name in p.options for p in proposals)}
        hosts = ranks.groups([proposal.hosts[""] for proposal in proposals])
        return codec.encode(Terms(common, first.folder, first.run_id, {ranks.label(r): h for h, r in hosts.items()}))

    def _name_misspelt_variables(self) -> None:
        if config.FOLDER_VARIABLE not in os.environ:  # else a command has named them
            for warning in [warning for warning in config.misspelt_variables() if warning not in _warned]:
                _warned.add(warning)
                self.report.say(warning)

    def _make(self, kind: type[Participant], settings: Settings, taps: Taps) -> Participant:
        auditor, controls = self._auditor, self._driver.controls
        meet = partial(auditor.meet, kind.__name__)
        shared = self.job, self._progress, settings, self.bus
        return kind(Context(*shared, taps, meet, controls, auditor.announcements))

    def drop(self, chosen: Callable[[type[Participant]], bool], reason: str = "") -> None:
        """End some checks on this rank, and free what they hold."""
        for name, member in self._roster.members.items():
            if member.participant and chosen(member.kind):
                self._roster.dismiss(name)
                member.participant = None
                self.report.enter((), [(rule.id, "skipped", reason) for rule in member.kind.rules if reason])

    def abandon(self) -> None:
        """In place of `begin`."""
        self.taps.remove()
        self.peers.close(rank_zero_is_slow=False)

    def _crash(self, error: Exception) -> None:
        """Of the engine or the driver. Repairs stay, since other ranks may wait in their collectives."""
        status, reason = failure_from(error, self.job.topology.rank)
        if not self._crashed:
            self._crashed = True
            reason = f"the guard crashed ({reason})" if status == "crashed" else reason
            self.report.enter((), [(rule, status, reason) for rule in self.report.document.checks])
            self.report.note_checks_off(reason)
            self.peers.stop_checks(reason)

    def share_error(self, error: BaseException) -> DDPGuardError | None:
        """That ends the stage on this rank. Returns the guard's own error where that is the real cause."""
        if not isinstance(error, SystemExit) or error.code:
            self.report.end_as("failed")
        return self.peers.share_error(error)

    def _note_unmatched_ignores(self) -> None:
        """One that matched in an earlier stage, perhaps in another process, has matched."""
        chosen = [settings.options for _, settings in self.plan.families.values()]
        unmatched = {entry for options in chosen for entry in options.unmatched()}
        before = self.report.document.sections.get("unmatched_ignores")
        if any(options.ignore for options in chosen):
            self.report.note("unmatched_ignores", sorted(unmatched if before is None else unmatched & set(before)))
        if before is None and not self.report.has_stopped:
            for note in terminal.unmatched_ignores(self.report.document):
                self.report.say(note)

    def close(self) -> None:
        if self._closed:
            return
        self._closed, report = True, self.report
        self.taps.remove()
        self._progress.ending = self._progress.ending or "finished"
        self.taps.contain(self.peers.judge_what_came_late)()
        report.note("cost", self.cost.added_to(report.document.sections.get("cost", {}), self._auditor.schedule))
        slow, has_compared = self._auditor.folder_is_slow, isinstance(self.peers, Peers) and self.loop.has_run
        if not slow:  # the watchdog may yet learn why the stage ended
            self.peers.close(rank_zero_is_slow=False)
        if has_compared:
            self._note_unmatched_ignores()
        report.end_as("failed" if self.job.terminating else "finished")
        written = report.write(final=True)
        if slow:
            self.peers.close(rank_zero_is_slow=True)
        found = report.document.severity_counts()
        if report.folder and (found["error"] or found["warning"] or has_compared):
            self._driver.tell_loggers(report.document, ())
            if not report.has_stopped:  # then the finding stays the last word
                report.say(summary.closing_line(report.document, report.path if written else None))
