"""The contents of `report.json`."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from lightning_ddp_guard.core.finding import SEVERITIES, Finding, Severity
from lightning_ddp_guard.core.text import shorten
from lightning_ddp_guard.report import folding

SCHEMA = 1
MAX_FINDINGS_PER_RULE = 10
MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
STATUSES = ("skipped", "passed", "fired", "crashed")  # a later one replaces an earlier one


class UnreadableReport(ValueError):
    pass


@dataclass
class Report:
    world_size: int
    findings: list[Finding] = field(default_factory=list)
    checks: dict[str, dict[str, str]] = field(default_factory=dict)
    sections: dict[str, Any] = field(default_factory=dict)  # every other top-level field

    def add(self, finding: Finding) -> Finding | None:
        """Keep one finding for each rule and subject. Returns it as kept, or None where it is no news."""
        self.mark(finding.rule, "fired")
        same_rule = [known for known in self.findings if known.rule == finding.rule]
        if not finding.subjects and (known := self.about(finding.rule, finding.subject)):
            if not _supersedes(finding, known) or (known.subjects and folding.belong_together(known, finding)):
                return None
            finding = replace(finding, location=finding.location or known.location)
            if not known.subjects:
                self.findings.remove(known)
                same_rule.remove(known)
        if known := next((known for known in same_rule if folding.belong_together(known, finding)), None):
            if together := folding.folded(known, finding):
                self.findings[self.findings.index(known)] = together
            return together
        if sum(known.at_least(finding.severity) for known in same_rule) >= MAX_FINDINGS_PER_RULE:
            self.checks[finding.rule]["reason"] = f"only the first {MAX_FINDINGS_PER_RULE} are listed"
            return None
        causes = (f.rule for f in self.findings if finding.rule in f.explains and f.at_least("warning"))
        kept = replace(finding, caused_by=next(causes, finding.caused_by))
        self.findings.append(kept)
        return kept

    def about(self, rule: str, subject: str) -> Finding | None:
        """The gravest finding that covers this subject."""
        covering = [finding for finding in self.findings if finding.covers(rule, subject)]
        return max(covering, key=lambda finding: SEVERITIES.index(finding.severity), default=None)

    def mark(self, rule: str, status: str, reason: str = "") -> None:
        known = self.checks.get(rule, {"status": "skipped"})["status"]
        if STATUSES.index(status) > STATUSES.index(known) or status == known == "skipped":
            self.checks[rule] = {"status": status, "reason": reason}

    def status_counts(self) -> Counter[str]:
        return Counter(check["status"] for check in self.checks.values())

    def severity_counts(self) -> Counter[str]:
        """A cause and its effects count as one."""
        return Counter(_gravest(cause, *effects) for cause, effects in self.stories())

    def stories(self) -> list[tuple[Finding, list[Finding]]]:
        """Each cause with its effects, the gravest story first."""
        told: list[tuple[Finding, list[Finding]]] = []
        first_with: dict[str, int] = {}  # by rule
        for finding in self.findings:
            if (place := first_with.get(finding.caused_by, len(told))) < len(told):
                told[place][1].append(finding)
            else:
                told.append((finding, []))
            first_with[finding.rule] = min(place, first_with.get(finding.rule, place))
        return sorted(told, key=lambda story: -SEVERITIES.index(_gravest(story[0], *story[1])))

    def to_dict(self) -> dict[str, object]:
        findings = [finding.to_dict() for finding in self.findings]
        fixed = {"schema": SCHEMA, "world_size": self.world_size, "findings": findings, "checks": self.checks}
        return fixed | self.sections

    @classmethod
    def from_dict(cls, stored: object) -> "Report":
        if not isinstance(stored, dict) or not isinstance(stored.get("schema"), int):
            raise UnreadableReport('it is not a ddp-guard report: it has no "schema" number')
        if stored["schema"] > SCHEMA:
            raise UnreadableReport(
                f"it has schema {stored['schema']}, from a newer release; this one reads up to schema"
                f" {SCHEMA}. Upgrade lightning-ddp-guard"
            )
        _check_values(stored)
        try:
            known = msgspec.convert(stored, _Stored)
        except msgspec.ValidationError as error:
            raise UnreadableReport(f"a field is missing or of the wrong type ({shorten(str(error), 200)})") from None
        checks = {rule: stored["checks"][rule] | {"reason": check.reason} for rule, check in known.checks.items()}
        sections = {name: v for name, v in stored.items() if name not in ("schema", "world_size", "findings", "checks")}
        return cls(known.world_size, known.findings, checks, sections)


class _Check(msgspec.Struct):
    status: str
    reason: str = ""


class _Stored(msgspec.Struct):
    """The fields that readers count on."""

    world_size: int
    findings: list[Finding]
    checks: dict[str, _Check]
    status: str = ""
    started: str = ""
    updated: str = ""
    hosts: dict[str, str] = {}
    run: dict[str, object] = {}


def _check_values(value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise UnreadableReport(TOO_DEEP)
    if isinstance(value, int | float) and not abs(value) < 1e300:
        raise UnreadableReport("it holds a number that is infinite, too large or NaN")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_values(part, depth + 1)


def _gravest(*findings: Finding) -> Severity:
    return max((finding.severity for finding in findings), key=SEVERITIES.index)


def _supersedes(new: Finding, known: Finding) -> bool:
    if new.repaired != known.repaired and not known.at_least("warning"):
        return new.repaired or new.at_least("warning")
    # A note is a running measurement, so the latest one stands.
    return not known.at_least(new.severity) or (new.severity == known.severity == "info" and not new.repaired)
