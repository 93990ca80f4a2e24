"""What a stop prints: a few frames and then the finding, once for all ranks."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from types import TracebackType

from rich.text import Text

from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.core.text import printable
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.document import Report


def stop_text(
    report: Report, fatal: Sequence[Finding], unprinted: Sequence[Finding], path: str | None, frames: Sequence[str]
) -> list[Text]:
    """`frames` is empty where a watchdog ends the job."""
    stories = [
        (cause, effects)
        for cause, effects in report.stories()
        if any(told.covers(finding.rule, finding.subject) for told in (cause, *effects) for finding in fatal)
    ] or [(fatal[0], [])]
    last = {(finding.rule, finding.subject) for cause, effects in stories for finding in (cause, *effects)}
    rules = ", ".join(dict.fromkeys(f"[{cause.rule}]" for cause, _ in stories))
    lines = ["Traceback (most recent call last):", *frames] if frames else []
    lines.append(f"DDPGuardError: {rules} stops the job{'' if frames else '; ranks that are stuck are ended'}.")
    return [
        *terminal.news_text([finding for finding in unprinted if (finding.rule, finding.subject) not in last]),
        terminal.remark(terminal.tally(report) + (f". Report: {path}" if path else ".")),
        Text("\n".join(map(printable, lines))),
        *(terminal.finding_text(cause, effects) for cause, effects in reversed(stories)),
    ]


class _QuietHook:
    """Earlier hooks still run, since loggers learn from theirs that the run has failed."""

    def __init__(self) -> None:
        self._before = sys.excepthook
        self.told: set[str] = set()

    def __call__(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        is_told = isinstance(error, DDPGuardError) and any(finding.rule in self.told for finding in error.findings)
        with redirect_stderr(io.StringIO() if is_told else sys.stderr):
            self._before(kind, error, frames)


def print_no_traceback_for(fatal: Sequence[Finding]) -> None:
    """If nothing catches the error. Python would print it again on every rank."""
    hook = sys.excepthook = sys.excepthook if isinstance(sys.excepthook, _QuietHook) else _QuietHook()
    hook.told.update(finding.rule for finding in fatal)
