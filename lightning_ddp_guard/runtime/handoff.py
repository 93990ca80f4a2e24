"""How findings get from spawned or forked ranks back to the parent, whose callbacks are only copies."""

import json
import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from lightning_ddp_guard.report.document import Report


class Handoff:
    """Made with a guard object. Its file exists only after a run in child processes, and goes when it does."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"ddp-guard-{uuid.uuid4().hex}.json")
        self.report: Report | None = None  # of a run in this process
        weakref.finalize(self, _remove, self._path, os.getpid())

    def __getstate__(self) -> dict[str, object]:
        return {"_path": self._path, "report": None}

    def write(self, report: Report) -> None:
        draft = self._path.with_suffix(f".{os.getpid()}")
        with suppress(OSError):
            with open(draft, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                json.dump(report.to_dict(), file)
            draft.replace(self._path)
        with suppress(OSError):
            draft.unlink()

    def read(self) -> Report | None:
        try:
            return self.report or Report.from_dict(json.loads(self._path.read_text()))
        except (OSError, ValueError):
            return None


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()
