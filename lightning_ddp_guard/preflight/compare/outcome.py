"""The result of a check, as a report and as text."""

from dataclasses import dataclass, field

from rich.text import Text

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.preflight.rules import MetricParity, ResumeMismatch
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.document import Report


@dataclass
class Outcome:
    ranks: int
    findings: list[Finding] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why something could not be compared
    notes: list[str] = field(default_factory=list)
    steps: int = 0
    gradient_error: float | None = None
    tolerance: float | None = None
    gradients_agree: bool = False
    metrics: list[str] = field(default_factory=list)  # those that were compared
    printed: int = 0  # how many printed numbers were

    @property
    def verdict(self) -> str:
        return "mismatch" if self.findings else "inconclusive" if self.reasons else "match"

    def report(self) -> Report:
        names = ("verdict", "gradient_error", "tolerance", "steps", "metrics", "printed", "notes")
        section = {name: getattr(self, name) for name in names} | {"reason": " ".join(self.reasons)}
        report = Report(self.ranks, sections={"parity": section})
        for rule in (rule for rule in RULES.values() if rule.family == "parity" and rule is not ResumeMismatch):
            if rule is MetricParity:
                passed, reason = (
                    bool(self.metrics or self.printed),
                    "no validation value or printed number was compared",
                )
            else:
                passed, reason = self.gradients_agree, "the gradients were not shown to agree"
            report.mark(rule.id, "passed" if passed else "skipped", "" if passed else reason)
        for finding in self.findings:
            report.add(finding)
        return report

    def texts(self) -> list[Text]:
        texts = terminal.news_text(self.findings) + [Text()] * bool(self.findings)
        texts += [terminal.remark(f"note: {note}") for note in self.notes]
        texts += [terminal.remark(f"cannot compare: {reason}") for reason in self.reasons]
        return [*texts, terminal.remark(self.summary())]

    def summary(self) -> str:
        summary = f"{self.verdict}: {self.ranks} ranks against one process"
        if self.gradient_error is not None:
            summary += f", {plural(self.steps, 'optimizer step')}, gradient error {self.gradient_error:.1e}"
            summary += f" (tolerance {self.tolerance:.1e}), {plural(len(self.metrics), 'validation value')}"
        return summary + (f", {plural(self.printed, 'printed number')}" if self.printed else "")
