"""The contents of `report.json`."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_ddp_guard.core.finding import SEVERITIES, Finding, Severity
from lightning_ddp_guard.report import folding

SCHEMA = 1
MAX_FINDINGS_PER_RULE = 10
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
        for finding in self.findings:
            for cause, effects in told:
                if finding.caused_by in {known.rule for known in (cause, *effects)}:
                    effects.append(finding)
                    break
            else:
                told.append((finding, []))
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
        sections = dict(stored)
        del sections["schema"]
        try:
            findings = [_checked(Finding.from_dict(entry)) for entry in sections.pop("findings")]
            checks = {
                rule: {**check, "status": str(check["status"]), "reason": str(check.get("reason", ""))}
                for rule, check in sections.pop("checks").items()
            }
            return cls(int(sections.pop("world_size")), findings, checks, sections)
        except KeyError as error:
            raise UnreadableReport(f"it lacks the field {error}") from None
        except (TypeError, AttributeError, ValueError) as error:
            raise UnreadableReport(f"a field is missing or of the wrong type ({error})") from None


def _gravest(*findings: Finding) -> Severity:
    return max((finding.severity for finding in findings), key=SEVERITIES.index)


def _supersedes(new: Finding, known: Finding) -> bool:
    if new.repaired != known.repaired and not known.at_least("warning"):
        return new.repaired or new.at_least("warning")
    # A note is a running measurement, so the latest one stands.
    return not known.at_least(new.severity) or (new.severity == known.severity == "info" and not new.repaired)


def _checked(finding: Finding) -> Finding:
    if finding.severity not in SEVERITIES:
        raise ValueError(f"severity {finding.severity!r} is not one of {', '.join(SEVERITIES)}")
    return finding
