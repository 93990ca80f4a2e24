"""Rank 0's part of a round: running the judges on the ranks' records, and entering what they say in the report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import SEVERITIES, Finding
from lightning_ddp_guard.core.judge import JUDGES, Declined, Excused, LookAgain, Outcome, Section, Undecided
from lightning_ddp_guard.core.line import location
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.record import Memo, Message, Question, Record
from lightning_ddp_guard.core.rule import RULES, Rule
from lightning_ddp_guard.core.topology import size_of
from lightning_ddp_guard.engine.observer import Participant
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.engine.roster import Failure, Member, Roster
from lightning_ddp_guard.engine.wire import Envelope, Packed
from lightning_ddp_guard.report.live import LiveReport, Mark

MAX_FATAL = 10


@dataclass
class Untold:
    """What the other ranks have yet to hear."""

    findings: list[Finding] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    fatal: list[Finding] = field(default_factory=list)
    dismissed: list[str] = field(default_factory=list)
    looks_again: bool = False


def dated(finding: Finding, stage: str, epoch: int, step: int) -> Finding:
    """Unless it says itself when it began."""
    return finding if finding.stage else replace(finding, stage=stage, epoch=epoch, step=step)


def completed(finding: Finding, participant: Participant | None, report: LiveReport) -> Finding:
    """With its place, which is looked for only once, and without the offer of a repair that is on or cannot be."""
    if participant is None or participant.settings.options.ignores(finding.rule, finding.subject):
        return finding
    if participant.settings.repairs(rule := RULES[finding.rule]) or participant.job.trainer is None:
        finding = replace(finding, fix=finding.fix.replace(rule.or_repair(), ""))
    finding = replace(finding, fix=participant.settings.words.in_the_group(finding.fix))
    if finding.location is None and not report.has(finding):
        finding = replace(finding, location=location(participant.locate(finding)))
    return finding


def without_misnomers(findings: Sequence[Finding]) -> list[Finding]:
    """A finding that replaces another is at least as grave."""
    kept = []
    for finding in findings:
        if not any(finding.rule in other.replaces for other in findings):
            grades = [other.severity for other in findings if other is finding or other.rule in finding.replaces]
            kept.append(replace(finding, severity=max(grades, key=SEVERITIES.index)))
    return kept


def statuses(evidence_for: Iterable[type[Rule]], outcomes: Sequence[Outcome]) -> list[Mark]:
    """A rule passes where its evidence came, and its judge neither found anything nor wants to know more."""
    undecided = {o.rule: o.reason for o in outcomes if isinstance(o, Undecided)}
    excuses = {o.rule: o.reason for o in outcomes if isinstance(o, Excused)}
    fired = {o.rule for o in outcomes if isinstance(o, Finding)}
    asks = any(isinstance(outcome, Question) for outcome in outcomes)
    passed = [rule for rule in evidence_for if not asks and rule not in undecided and rule.id not in fired]
    skipped = [(rule.id, "skipped", reason) for rule, reason in undecided.items() if reason]
    return [*((rule.id, "passed", excuses.get(rule, "")) for rule in passed), *skipped]


class Judging:
    def __init__(self, roster: Roster, report: LiveReport, stage: str) -> None:
        self._roster, self._report, self._stage = roster, report, stage
        self._untold = Untold()
        self._findings: list[Finding] = []  # they wait for the last answer, so that a cause is told before its effects
        self._failed: set[str] = set()

    def judge(self, envelopes: Sequence[Envelope], late: bool = False) -> tuple[list[Packed], bool]:
        """The messages, and whether another round must follow. After a round that was missed, none can."""
        self._note_announcements(envelopes)
        self._note_failures({name: failure for e in envelopes for name, failure in e.failures.items()})
        messages: list[tuple[str, str, Message | Memo]] = []
        for (name, _, _, team), column in _sent_by_whole_teams(envelopes).items():
            member = self._roster.members.get(name)  # rank 0 may be alone in its team, and lack it
            if member and name not in self._failed and not (late and issubclass(member.kind, Repair)):
                said = member.taps.contain(self._run_judge)(member, team, column) or ()
                messages += [(name, team, message) for message in said]
        self._note_failures(self._roster.failures)
        messages = [message for message in messages if message[0] not in self._failed and not late]
        # A repair's messages are confirmed, so that one which fails on a rank is undone on all before it acts.
        members = self._roster.members
        goes_on = any(isinstance(m, Question) or issubclass(members[name].kind, Repair) for name, _, m in messages)
        if not goes_on:
            self._conclude(envelopes[0], late)
        return [Packed.of(*message) for message in messages], goes_on

    def take_untold(self) -> Untold:
        untold, self._untold = self._untold, Untold()
        return untold

    def _run_judge(self, member: Member, team: str, column: Mapping[int, Packed]) -> list[Message | Memo]:
        distinct = {packed: cast(Record, packed.unpack()) for packed in set(column.values())}
        records = [distinct[packed] for packed in column.values()]
        judge = JUDGES[type(records[0])]
        with ranks.within(list(column)):
            outcomes = list(judge.decide(records, member.settings))
        marks = statuses(judge.evidence_for, outcomes)
        self._mark(mark for mark in marks if not member.settings.options.ignores(mark[0]))
        for outcome in outcomes:
            if isinstance(outcome, Finding):
                self._findings.append(completed(outcome, member.participant, self._report))
            elif isinstance(outcome, Section):
                self._report.note(outcome.name, outcome.revise(self._report.document.sections.get(outcome.name)))
            elif isinstance(outcome, Declined):
                self._decline(outcome.rule.id, outcome.reason)
            elif isinstance(outcome, LookAgain):
                self._untold.looks_again = True
            elif isinstance(outcome, Memo) and member.participant and 0 in column:
                list(member.participant.hear_in(team, outcome) or ())
        return [o for o in outcomes if isinstance(o, Message) or (isinstance(o, Memo) and 0 not in column)]

    def _note_announcements(self, envelopes: Sequence[Envelope]) -> None:
        announced = [announcement for envelope in envelopes for announcement in envelope.announcements]
        self._findings += {(a.finding.rule, a.finding.subject): a.finding for a in announced if a.finding}.values()
        for declined in (a.declined for a in announced if a.declined):
            self._decline(*declined)

    def _decline(self, rule: str, reason: str) -> None:
        known = self._report.document.sections.get("declined_repairs", {})
        if rule not in known:
            self._report.note("declined_repairs", known | {rule: reason})
            self._report.say(f"{rule} is not repaired: {reason}.")

    def _note_failures(self, failures: dict[str, Failure]) -> None:
        for name in [name for name in failures if name not in self._failed]:
            self._failed.add(name)
            self._untold.dismissed.append(name)
            if (member := self._roster.members.get(name)) is None:
                continue
            status, reason = failures[name]
            is_repair = issubclass(member.kind, Repair)
            rules = [rule.id for rule in member.kind.rules if not is_repair or member.settings.repairs(rule)]
            if status == "crashed":
                what = "a repair" if is_repair else "a check"
                self._report.say(f"{what} crashed ({reason}) and is off: {', '.join(rules)}. The job goes on.")
            for rule in rules:
                if is_repair and status == "skipped":
                    self._decline(rule, reason)
                else:
                    self._mark([(rule, status, reason)])

    def _mark(self, marks: Iterable[Mark]) -> None:
        for rule, status, reason in marks:
            before = self._report.document.checks.get(rule)
            self._report.enter((), [(rule, status, reason)])
            if self._report.document.checks.get(rule) != before:
                self._untold.marks.append((rule, status, reason))

    def _options(self, finding: Finding) -> Options:
        members = self._roster.members.values()
        return next(m.settings.options for m in members if any(rule.id == finding.rule for rule in m.kind.rules))

    def _conclude(self, when: Envelope, late: bool) -> None:
        # Several teams may find the same, and the first speaks for them.
        firsts: dict[object, Finding] = {}
        for finding in self._findings:
            firsts.setdefault((finding.rule, finding.subject, finding.severity, finding.repaired), finding)
        findings, self._findings = list(firsts.values()), []
        heeded = [finding for finding in findings if not self._options(finding).ignores(finding.rule, finding.subject)]
        ignored = {finding.rule for finding in findings} - {finding.rule for finding in heeded}
        self._mark((rule, "skipped", "what it found is ignored") for rule in ignored)
        renamed = {finding.rule: cause.rule for cause in heeded for finding in heeded if finding.rule in cause.replaces}
        self._mark((rule, "skipped", f"what it found is reported as {cause}") for rule, cause in renamed.items())
        heeded = without_misnomers(heeded)
        causes = [finding for finding in heeded if finding.explains]
        heeded.sort(key=lambda finding: sum(finding.rule in cause.explains for cause in causes))
        heeded = [dated(finding, self._stage, when.epoch, when.step) for finding in heeded]
        self._untold.fatal = [*self._untold.fatal, *(f for f in heeded if self._options(f).fails(f))][:MAX_FATAL]
        self._untold.findings += self._report.enter(heeded, stopping=bool(self._untold.fatal) and not late)


def _sent_by_whole_teams(envelopes: Sequence[Envelope]) -> dict[tuple[str, ...], dict[int, Packed]]:
    """By owner, kind, subject and team, and then by rank."""
    columns: dict[tuple[str, ...], dict[int, Packed]] = {}
    for rank, envelope in enumerate(envelopes):
        for packed in envelope.records:
            columns.setdefault(packed[:4], {})[rank] = packed
    return {key: column for key, column in columns.items() if len(column) == size_of(key[3])}
