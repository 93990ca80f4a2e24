"""A run's report as it grows, and its way to the terminal and the disk."""

import copy
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.text import without_secrets
from lightning_ddp_guard.report import files, html, run, stop, terminal
from lightning_ddp_guard.report import folder as folders
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.for_parent import ReportForParent

Mark = tuple[str, str, str]  # a rule, its status and the reason
SECONDS_IN_PASSING = 0.25  # that a running job waits for a write; a slower one goes on behind its back
SECONDS_TO_WRITE = 60  # at a stop, and at the end
SECONDS_BETWEEN_SIGNS_OF_LIFE = (2, 30)  # a tenth of the run's age, within these


class LiveReport:
    """Every rank keeps the same, so that any can leave it on disk. The main thread and the watchdog use it."""

    def __init__(self, document: Report, folder: str, speaks: bool, for_parent: Sequence[ReportForParent] = ()) -> None:
        self.document = document
        self.folder = folder
        self.speaks = speaks
        self.folder_is_slow = self.has_stopped = False
        self.waits_for_a_finding = False  # it leaves no file without one
        self.on_news: Callable[[Sequence[Finding]], None] = lambda _: None  # called where this rank speaks
        self._began, self._latest_since, self._is_latest = time.monotonic(), run.now(), True
        self._written_at: float | None = None
        self._unprinted: list[Finding] = []
        self._for_parent = for_parent
        self._lock = threading.RLock()
        self._unwritten: tuple[Report, bool] | None = None  # the latest state, and whether with its page
        self._writer: threading.Thread | None = None
        self._write_failed = self._warned = self._has_page = False

    @property
    def path(self) -> str:
        """For the user to read."""
        latest = files.inside(self.folder, files.JSON_NAME)
        return without_secrets(latest if self._is_latest else folders.own_file(self.folder, self.document), self.folder)

    def end_as(self, status: run.Status) -> None:
        """The first cause stands."""
        if self.document.sections["status"] == "running":
            self.note("status", status)

    def show_life(self) -> None:
        """Write again now and then, without waiting, so that `updated` tells a killed job from a running one."""
        least, most = SECONDS_BETWEEN_SIGNS_OF_LIFE
        if (last := self._written_at) and time.monotonic() - last > min(max((last - self._began) / 10, least), most):
            if self.document.sections["status"] == "running":
                self.write(waits=False)

    def has(self, finding: Finding) -> bool:
        return any(_tells(known, finding) for known in list(self.document.findings))

    def enter(self, findings: Iterable[Finding], marks: Iterable[Mark] = (), stopping: bool = False) -> list[Finding]:
        """Returns the findings that are news. They are printed by then or, when `stopping`, by `record_stop`."""
        with self._lock:
            for mark in marks:
                self.document.mark(*mark)
            before = {_identity(finding): finding.subjects for finding in self.document.findings}
            kept = {_identity(kept): kept for finding in findings if (kept := self.document.add(finding))}
            news = [finding for identity, finding in kept.items() if before.get(identity) != finding.subjects]
        loud = [finding for finding in news if finding.repaired or finding.at_least("warning")]
        if stopping:
            self._unprinted += loud
        elif loud:
            if self.speaks:
                grown = [terminal.grown_text(f, before[_identity(f)]) for f in loud if _identity(f) in before]
                terminal.show(*terminal.news_text([f for f in loud if _identity(f) not in before]), *grown)
            self.write()
            self._pass_on(loud)
        return news

    def _pass_on(self, findings: Sequence[Finding]) -> None:
        if self.speaks and findings:
            self.on_news(findings)

    def record_stop(self, fatal: Sequence[Finding], frames: Sequence[str] = ()) -> None:
        """Have the report on disk and the finding printed, before any rank raises."""
        with self._lock:
            self.document.sections["run"]["stopped_by"] = [[finding.rule, finding.subject] for finding in fatal]
            is_news, self.has_stopped = bool(fatal) and not self.has_stopped, self.has_stopped or bool(fatal)
            if fatal:
                self.end_as("stopped")
        written = self.write(final=True)
        if is_news:
            stop.print_no_traceback_for(fatal)
            self._pass_on(self._unprinted)
        if is_news and self.speaks:
            terminal.show(
                *stop.stop_text(self.document, fatal, self._unprinted, self.path if written else None, frames)
            )

    def note(self, section: str, value: object) -> None:
        with self._lock:
            self.document.sections[section] = value

    def note_checks_off(self, reason: str) -> None:
        self.note("checks_off", reason)
        self.say(f"warning: {reason}, so nothing more is checked in this stage. The job goes on.")

    def say(self, message: str) -> None:
        if self.speaks:
            terminal.show(terminal.remark(without_secrets(message, self.folder)))

    def write(self, final: bool = False, page: bool = False, waits: bool = True) -> bool:
        """A `final` write adds the page, and is waited for. Returns whether the report is known to be on disk."""
        with self._lock:
            self.document.sections["updated"], self._written_at = run.now(), time.monotonic()
            for parent in self._for_parent:
                parent.write(self.document)
            if not (self.speaks and self.folder) or (self.waits_for_a_finding and not self.document.findings):
                return False
            self._has_page |= page or final  # from then on it is kept true
            self._unwritten = copy.deepcopy(self.document), self._has_page
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_latest, name="ddp-guard-writer", daemon=True)
                self._writer.start()
            writer = self._writer
        if not waits:
            return False
        writer.join(SECONDS_TO_WRITE if final else 0 if self.folder_is_slow else SECONDS_IN_PASSING)
        self.folder_is_slow |= writer.is_alive()
        return not (writer.is_alive() or self._write_failed)

    def _write_latest(self) -> None:
        while True:
            with self._lock:
                if self._unwritten is None:
                    self._writer = None
                    return
                (document, page), self._unwritten = self._unwritten, None
            try:
                rendered = html.render(document) if page else None
                self._is_latest = folders.save(document, self.folder, self._latest_since, rendered)
                self._write_failed = False
            except Exception as error:  # each file system raises its own
                if not self._warned:
                    self.say(f"warning: cannot write the report in {self.folder} ({error}). The job goes on.")
                self._write_failed = self._warned = True

    def is_on_disk(self, finding: Finding) -> bool:
        """Whether another rank has written this finding already."""
        try:
            stored = files.read_json(folders.own_file(self.folder, self.document))
        except Exception:
            return False
        return any((f.rule, f.subject) == (finding.rule, finding.subject) for f in stored.findings)


def _tells(known: Finding, new: Finding) -> bool:
    return known.covers(new.rule, new.subject) and (known.severity, known.repaired) == (new.severity, new.repaired)


def _identity(finding: Finding) -> tuple[str, str, str, bool]:
    return finding.rule, finding.subject, finding.severity, finding.repaired
