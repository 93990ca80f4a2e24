"""Every rank's part of a round: collecting records, handing them in, and acting on the verdict."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.record import Memo, Message, Record
from lightning_ddp_guard.core.status import Notice, Progress, RankStatus, Wait
from lightning_ddp_guard.core.topology import Team, key_of
from lightning_ddp_guard.engine.cost import Cost
from lightning_ddp_guard.engine.judging import Judging, completed, dated
from lightning_ddp_guard.engine.observer import Announcement, Observer, Participant
from lightning_ddp_guard.engine.repair import GoAhead, Repair
from lightning_ddp_guard.engine.roster import Roster
from lightning_ddp_guard.engine.schedule import Schedule
from lightning_ddp_guard.engine.wire import Envelope, Packed, Verdict
from lightning_ddp_guard.peers import codec
from lightning_ddp_guard.peers.group import Alone, Peers
from lightning_ddp_guard.report.live import LiveReport
from lightning_ddp_guard.taps import stack

Addressed = Iterable[tuple[str, Record]]  # each with the key of its team


class Auditor:
    def __init__(
        self, job: Job, progress: Progress, roster: Roster, peers: Alone | Peers, report: LiveReport, cost: Cost
    ) -> None:
        self._job, self._progress, self._roster, self._peers, self._report = job, progress, roster, peers, report
        self._cost = cost
        self._judging = Judging(roster, report, job.stage)
        self.schedule = Schedule(None)
        self.announcements: list[Announcement] = []
        self.folder_is_slow = False

    def audit(self, point: Point, wait: Wait = Wait.BRIEFLY) -> bool:
        """Observe, compare and, where a finding reaches `fail_on`, raise on every rank. False if they did not meet."""
        if not self._peers.can_meet():
            return False
        began = time.perf_counter()
        records = [packed for name, p in self._roster.active() for packed in self._collect(name, _observe, p, point)]
        return self._hold(point.value, records, wait, began)

    def agree_on_repairs(self) -> None:
        repairs = [(name, repair) for name, repair in self._roster.active() if isinstance(repair, Repair)]
        if any(issubclass(member.kind, Repair) for member in self._roster.members.values()) and self._peers.can_meet():
            records = [packed for name, repair in repairs for packed in self._collect(name, _readiness, repair)]
            self._hold(Point.REPAIRS.value, records, Wait.AS_THE_JOB_WOULD, time.perf_counter())

    def meet(self, name: str, point: str, team: Team, records: Sequence[Record], wait: Wait) -> bool:
        """A round for one observer or repair."""
        packed = [Packed.of(name, key_of(team), record) for record in records]
        return self._peers.can_meet() and self._hold(point, packed, wait, time.perf_counter())

    def _collect(self, name: str, produce: Callable[..., Addressed], *args: object) -> list[Packed]:
        def packed() -> list[Packed]:
            return [Packed.of(name, team, record) for team, record in produce(*args)]

        return self._roster.members[name].taps.contain(packed)() or []

    def _hold(self, point: str, records: list[Packed], wait: Wait, began: float) -> bool:
        stretch = point == Point.BATCH
        while (verdict := self._exchange(point, records, wait, stretch)) is not None:
            records = self._adopt(verdict)
            if not verdict.goes_on:
                self._cost.note_audit(point, time.perf_counter() - began)
                return True
            wait, stretch = Wait.AS_THE_JOB_WOULD, False  # all ranks are here
        return False

    def _exchange(self, point: str, records: list[Packed], wait: Wait, stretch: bool) -> Verdict | None:
        failures, last_audit = dict(self._roster.failures), self._cost.take_last_audit()
        envelope = Envelope(records, failures, self.announcements, last_audit, self._job.epoch, self._job.step)
        text = codec.encode(envelope)
        self.announcements.clear()
        verdict = self._peers.meet(point, text, partial(self._decide, stretch), wait)
        return None if verdict is None else codec.decode(verdict, Verdict)

    def _decide(self, stretch: bool, texts: list[str]) -> str:
        """On rank 0. A report that stops the job is on disk before any rank hears the verdict."""
        envelopes = [codec.decode(text, Envelope) for text in texts]
        self._cost.settle([envelope.last_audit for envelope in envelopes])
        messages, goes_on = self._judging.judge(envelopes)
        untold = self._judging.take_untold()
        self._report.show_life()
        if untold.fatal:
            self._report.record_stop(untold.fatal, stack.users_traceback())
        schedule = self.schedule
        interval = self._cost.fitting_interval(schedule, self._progress.count) if stretch else schedule.interval
        told = untold.findings, untold.marks, untold.fatal, messages, untold.dismissed
        return codec.encode(Verdict(*told, goes_on, interval, untold.looks_again, self._report.folder_is_slow))

    def judge_late(self, texts: list[str]) -> None:
        """On rank 0. What it finds is acted on where the ranks next meet."""
        self._judging.judge([codec.decode(text, Envelope) for text in texts], late=True)

    def _adopt(self, verdict: Verdict) -> list[Packed]:
        """Returns the answers to its questions."""
        if self._job.topology.rank != 0:
            self._report.enter(verdict.findings, verdict.marks)
            if verdict.fatal:
                self._report.record_stop(verdict.fatal)
        for name in verdict.dismissed:
            self._roster.dismiss(name)
        if verdict.fatal:
            raise DDPGuardError(verdict.fatal)
        self.folder_is_slow = verdict.folder_is_slow
        self.schedule.agree_on(verdict.interval, self._progress.count)
        if verdict.audits_next_batch:
            self.schedule.audit_next_batch()
        active = dict(self._roster.active())
        heard = (packed for packed in verdict.messages if packed.owner in active)
        return [answer for m in heard for answer in self._collect(m.owner, _deliver, active[m.owner], m)]

    def diagnose(self, statuses: Mapping[int, RankStatus]) -> Notice:
        """On the watchdog's thread, so outside the meter."""
        findings: list[Finding] = []
        fatal: list[Finding] = []
        for name, observer in self._roster.active():
            try:
                judges = observer.status_judges if isinstance(observer, Observer) else ()
                teams = _by_team(statuses) if judges and observer.among != "all" else [statuses]
                alarms = [alarm for judge in judges for team in teams if (alarm := judge(team, observer.settings))]
                alarms = [replace(a, finding=completed(a.finding, observer, self._report)) for a in alarms]
            except Exception as error:
                self._roster.fail(name, error)
                continue
            options = observer.settings.options
            for alarm in (a for a in alarms if not options.ignores(a.finding.rule, a.finding.subject)):
                findings.append(dated(alarm.finding, self._job.stage, self._job.epoch, self._job.step))
                ends = options.fails(alarm.finding) if alarm.fatal is None else alarm.fatal
                fatal += findings[-1:] if ends and options.fail_on != "never" else []
        return Notice(findings, fatal)


def _by_team(statuses: Mapping[int, RankStatus]) -> list[Mapping[int, RankStatus]]:
    teams = ranks.groups({rank: status.team for rank, status in statuses.items()})
    return [{rank: statuses[rank] for rank in team} for team in teams.values()]


def _observe(participant: Participant, point: Point) -> Addressed:
    return ((key_of(team), record) for team, record in participant.observe_by_team(point))


def _readiness(repair: Repair) -> Addressed:
    return [(key_of(repair.job.topology.everyone), repair.readiness())]


def _deliver(participant: Participant, packed: Packed) -> Addressed:
    message = cast(Message | Memo, packed.unpack())
    if isinstance(message, GoAhead) and isinstance(participant, Repair):
        participant.apply()
        return ()
    return ((packed.team, answer) for answer in participant.hear_in(packed.team, message) or ())
