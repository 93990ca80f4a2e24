"""Findings and their counts, straight to a Trainer's loggers: `self.log` could start a collective."""

import re
import textwrap
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.taps.patches import private

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

KEY = "ddp_guard/findings"
SECONDS_FROM_THE_WATCHDOG = 2


def name_of_the_run(trainer: Trainer) -> str:
    if trainer.loggers and trainer.is_global_zero:
        with suppress(Exception):  # a user's own logger may have neither
            parts = trainer.loggers[0].name, trainer.loggers[0].version
            return "/".join(str(part) for part in parts if part not in (None, ""))
    return ""


class Loggers:
    def __init__(self, trainer: Trainer, say: Callable[[str], None]) -> None:
        self._trainer, self._say, self._thread = trainer, say, threading.get_ident()
        self._refused: set[int] = set()

    def tell(self, report: Report, news: Sequence[Finding]) -> None:
        if not (self._trainer.is_global_zero and self._trainer.loggers):
            return
        if threading.get_ident() == self._thread:
            self._tell_each(report, news)
            return
        # The logger may be what the job hangs in.
        helper = threading.Thread(target=self._tell_each, args=(report, news), name="ddp-guard-loggers", daemon=True)
        helper.start()
        helper.join(SECONDS_FROM_THE_WATCHDOG)

    def _tell_each(self, report: Report, news: Sequence[Finding]) -> None:
        found, step = report.severity_counts(), self._trainer.global_step
        counts = {"errors": found["error"], "warnings": found["warning"], "notes": found["info"]}
        for logger in (logger for logger in self._trainer.loggers if id(logger) not in self._refused):
            try:
                logger.log_metrics({f"ddp_guard/{name}": float(count) for name, count in counts.items()}, step)
                if news:
                    _log_text(logger, news, [f for f in report.findings if f.grade != "note"], step)
            except Exception as error:
                self._refused.add(id(logger))
                self._say(f"warning: {type(logger).__name__} did not take the findings ({type(error).__name__}).")


def _text(finding: Finding) -> str:
    return terminal.finding_text(finding).plain.strip()


def _log_text(logger: "Logger", news: Sequence[Finding], so_far: Sequence[Finding], step: int) -> None:
    """W&B and MLflow replace what a key held, so they get all."""
    if isinstance(logger, classes("loggers.CSVLogger")):
        for finding in news:
            private(logger, "log_metrics")({KEY: re.sub(r"\s*\n\s*", " | ", _text(finding))}, step)
        logger.save()
    elif isinstance(logger, classes("loggers.MLFlowLogger")):
        private(logger, "experiment").log_text(private(logger, "run_id"), "\n\n".join(map(_text, so_far)), f"{KEY}.txt")
    elif hasattr(logger, "log_text"):
        rows = [[f.grade, f.rule, f.subject, f.step, _text(f)] for f in so_far]
        logger.log_text(key=KEY, columns=["severity", "rule", "subject", "step", "text"], data=rows, step=step)
    elif hasattr(board := getattr(logger, "experiment", None), "add_text"):
        for finding in news:  # indented, so that Markdown leaves it as it is
            private(board, "add_text")(f"ddp_guard/{finding.rule}", textwrap.indent(_text(finding), "    "), step)
        private(board, "flush")()
