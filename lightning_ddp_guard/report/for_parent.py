"""How findings get from spawned or forked ranks back to the parent, whose callbacks are only copies."""

import json
import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.report.document import Report


class ReportForParent:
    """Made with a guard object. Its file exists only after a run in child processes, and goes when it does."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"ddp-guard-{uuid.uuid4().hex}.json")
        self._report: Report | None = None
        self._superseded = ""  # what the file held when `_report` was newer
        weakref.finalize(self, _remove, self._path, os.getpid())

    def __getstate__(self) -> dict[str, object]:
        return {"_path": self._path, "_report": None, "_superseded": ""}

    @property
    def report(self) -> Report | None:
        """The live report of a run in this process."""
        return self._report

    @report.setter
    def report(self, report: Report) -> None:
        self._report, self._superseded = report, self._stored()

    def write(self, report: Report) -> None:
        text, draft = json.dumps(report.to_dict()), self._path.with_suffix(f".{os.getpid()}")
        with suppress(OSError):
            with open(draft, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(text)
            draft.replace(self._path)
            self._superseded = text
        with suppress(OSError):
            draft.unlink()

    def read(self) -> Report | None:
        """Of the latest run, whether that was here or in child processes."""
        stored = self._stored()
        if self._report is not None and stored == self._superseded:
            return self._report
        try:
            return Report.from_dict(json.loads(stored))
        except ValueError:
            return None

    def take_stop(self) -> list[Finding]:
        """The findings that stopped the children. Told once, so that a later failure is not blamed on them."""
        if (report := self.read()) is None or report is self._report:
            return []
        named = [tuple(entry) for entry in report.sections["run"].pop("stopped_by", ())]
        self._report = None
        self.write(report)
        return [finding for finding in report.findings if any(finding.covers(*entry) for entry in named)]

    def _stored(self) -> str:
        try:
            return self._path.read_text()
        except OSError:
            return ""


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()
