"""One Trainer's report as it grows, and its way to the terminal, the disk and the logger."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.report import files, html, terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.runtime.handoff import Handoff


class Ledger:
    """Every rank keeps the same ledger, so that any can leave it on disk. Both threads use it."""

    def __init__(self, report: Report, folder: str, speaks: bool, handoffs: list[Handoff]) -> None:
        self.report = report
        self.folder = folder
        self.speaks = speaks
        self._handoffs = handoffs
        self._lock = threading.RLock()
        self._write_failed = False

    @property
    def path(self) -> str:
        return files.inside(self.folder, files.JSON_NAME)

    def enter(self, findings: Iterable[Finding], marks: Iterable[Iterable[str]] = ()) -> list[Finding]:
        """Returns the findings that are news. They are printed and on disk by then."""
        with self._lock:
            for mark in marks:
                self.report.mark(*mark)
            before = {(f.rule, f.subject, f.severity, f.repaired) for f in self.report.findings}
            kept = [kept for finding in findings if (kept := self.report.add(finding))]
            news = [f for f in kept if (f.rule, f.subject, f.severity, f.repaired) not in before]
            if loud := [finding for finding in news if finding.repaired or finding.at_least("warning")]:
                if self.speaks:
                    terminal.show(*terminal.news_text(loud))
                self.write()
            return news

    def record_stop(self, fatal: list[Finding]) -> None:
        """Have the report on disk, with what stops the job, before any rank raises."""
        with self._lock:
            self.report.sections["run"]["stopped_by"] = [[finding.rule, finding.subject] for finding in fatal]
            self.write(page=True)

    def note(self, section: str, value: Any) -> None:
        with self._lock:
            self.report.sections[section] = value

    def say(self, message: str) -> None:
        if self.speaks:
            terminal.show(terminal.remark(message))

    def write(self, page: bool = False) -> bool:
        with self._lock:
            for handoff in self._handoffs:
                handoff.write(self.report)
            if not self.speaks:
                return False
            try:
                files.write_json(self.report, self.path)
                if page:
                    files.replace_file(files.inside(self.folder, files.HTML_NAME), html.render(self.report))
            except Exception as error:  # each file system raises its own
                if not self._write_failed:
                    self.say(f"warning: cannot write the report in {self.folder} ({error}). The job goes on.")
                self._write_failed = True
                return False
            return True

    def is_on_disk(self, finding: Finding) -> bool:
        """Whether another rank has written this finding already."""
        try:
            stored = files.read_json(self.path)
        except Exception:
            return False
        same_run = stored.sections.get("run", {}).get("id") == self.report.sections["run"]["id"]
        return same_run and any((f.rule, f.subject) == (finding.rule, finding.subject) for f in stored.findings)

    def log_counts(self, trainer: Any) -> None:
        """Straight to the loggers: `self.log` could start a collective."""
        found = self.report.severity_counts()
        counts = {"errors": found["error"], "warnings": found["warning"], "notes": found["info"]}
        for logger in trainer.loggers if trainer.is_global_zero else ():
            try:
                logger.log_metrics({f"ddp_guard/{k}": float(v) for k, v in counts.items()}, trainer.global_step)
            except Exception as error:
                self.say(f"warning: {type(logger).__name__} did not take the counts of findings ({error}).")


def stamped(finding: Finding, trainer: Any, stage: str) -> Finding:
    """Date a finding now, unless it says itself when it began."""
    if finding.stage:
        return finding
    return replace(finding, stage=stage, epoch=int(trainer.current_epoch), step=int(trainer.global_step))
