"""The answers of `ddp-guard check`, as a report and as text."""

from dataclasses import dataclass, field, replace

from rich.text import Text

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.text import plural, printable
from lightning_ddp_guard.preflight.compare.outcome import Outcome
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.live import Mark

CLEAN, FOUND, COULD_NOT_RUN, UNDECIDED = range(4)
# A fault that a runtime rule names shows in the gradients too.
_CAUSES_OF_A_MISMATCH = (
    "unsynced-gradients",
    "ungathered-queue",
    "gather-without-gradient",
    "lossy-batchnorm-conversion",
)
_EFFECTS = {
    "gradient-mismatch": (*_CAUSES_OF_A_MISMATCH, "rank-local-state", "unused-parameters", "untrained-parameters"),
    "gradient-scale": ("gather-without-gradient",),
    "batch-coupled-layer": ("lossy-batchnorm-conversion",),
    "batch-coupled-loss": ("uneven-loss-weight", "ungathered-queue"),
    "metric-parity": ("unsynced-metric", "unsynced-monitor", "double-synced-metric"),
}


@dataclass
class Answer:
    line: str
    findings: list[Finding] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def skip(self, rule: str, reason: str) -> None:
        self.marks = [*(mark for mark in self.marks if mark[0] != rule), (rule, "skipped", reason)]

    def note(self, rule: str, world_size: int, why: str) -> None:
        self.skip(rule, f"it cannot be told for {world_size} ranks: {why}")
        self.notes.append(f"{rule} cannot be told for {world_size} ranks: {why}.")


@dataclass
class Answers:
    ranks: int
    world_size: int
    options: Options
    rules: Answer
    parity: Outcome
    resume: Answer
    failure: str = ""  # how the script failed under the guard, once it had trained

    def report(self) -> Report:
        parity = self.parity.report()
        report = Report(self.ranks, sections=parity.sections)
        for mark in (
            *self.rules.marks,
            *self.resume.marks,
            *((rule, c["status"], c["reason"]) for rule, c in parity.checks.items()),
        ):
            ignored = self.options.ignores(mark[0])
            report.mark(
                mark[0], *(("skipped", "ignored") if ignored else ("passed", "") if mark[1] == "fired" else mark[1:])
            )
        fired = {finding.rule for finding in self.rules.findings}
        compared = (self._with_its_cause(finding) for finding in self.parity.findings if finding.rule not in fired)
        for finding in (*self.rules.findings, *compared, *self.resume.findings):
            if not self.options.ignores(finding.rule, finding.subject):
                report.add(finding)
        if unmatched := self.options.unmatched():
            report.sections["unmatched_ignores"] = unmatched
        report.sections["check"] = {
            "world_size": self.world_size,
            "answers": self._lines(report),
            "notes": self.rules.notes,
        }
        return report

    def _with_its_cause(self, finding: Finding) -> Finding:
        causes = (
            cause
            for cause in self.rules.findings
            if cause.rule in _EFFECTS.get(finding.rule, ()) and cause.at_least("warning")
        )
        same = (
            cause for cause in causes if finding.rule != "metric-parity" or cause.covers(cause.rule, finding.subject)
        )
        return replace(finding, caused_by=next((cause.rule for cause in same), ""))

    def _lines(self, report: Report) -> dict[str, str]:
        runtime = {mark[0] for mark in self.rules.marks}
        fired = list(dict.fromkeys(f.rule for f in report.findings if f.rule in runtime and f.at_least("warning")))
        passed = sum(check["status"] == "passed" for rule, check in report.checks.items() if rule in runtime)
        rules = f"{', '.join(fired)} fired" if fired else "none fired"
        judged = f", judged for {self.world_size} ranks" if self.world_size != self.ranks else ""
        ran = f"{self.rules.line}{judged}" + (", and then the script failed" if self.failure else "")
        return {
            "rules": f"{rules}; {plural(passed, 'check')} passed ({ran})",
            "parity": self.parity.summary(),
            "resume": self.resume.line,
        }

    def exit_code(self) -> int:
        if any(self.options.fails(finding) for finding in self.report().findings):
            return FOUND
        return COULD_NOT_RUN if self.failure else UNDECIDED if self.parity.verdict == "inconclusive" else CLEAN

    def texts(self) -> list[Text]:
        report = self.report()
        texts = [Text.assemble((f"{name:8}", "bold"), printable(line)) for name, line in self._lines(report).items()]
        loud = [
            (cause, effects)
            for cause, effects in report.stories()
            if any(f.at_least("warning") for f in (cause, *effects))
        ]
        texts += [terminal.finding_text(cause, effects) for cause, effects in loud]
        quiet = [cause for cause, effects in report.stories() if (cause, effects) not in loud]
        notes = [*(f"[{f.rule}] {f.message}" for f in quiet), *self.rules.notes, *self.parity.notes]
        remarks = [
            *(f"note: {note}" for note in notes),
            *terminal.unmatched_ignores(report),
            *(f"cannot compare: {reason}" for reason in self.parity.reasons),
        ]
        remarks += [f"could not run to the end: {self.failure}"] * bool(self.failure)
        return [*texts, *[Text()] * bool(remarks), *map(terminal.remark, remarks)]
