"""The numbers that a script prints, each with its line."""

import re
import sys
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import TextIO

from lightning_ddp_guard.preflight.record.places import frames_in_fit
from lightning_ddp_guard.preflight.record.records import Moment, PrintedAt, PrintedNumber, ProcessRecord
from lightning_ddp_guard.taps import stack

MAX_NUMBERS = 2000
MAX_LINE = 2000
_NUMBER = re.compile(r"(?<![\w.])-?\d{1,15}(\.\d+)?([eE][-+]?\d{1,2})?(?![\d.]*\d)")
# No run repeats a timing, and leaving the plain ones out spares the replay that would show it.
_TIMING = re.compile(r"\d\s*(m?s|secs?|seconds|min|minutes|[A-Za-z]*/s(ec)?)\b")
_REDRAWS = ("tqdm", "rich.live", "rich.progress", "warnings")


def _draws_a_bar(frames: list[stack.Frame]) -> bool:
    """A line that the script gives to `tqdm.write` is its own."""
    bars = [frame for frame in frames if frame.module.startswith(_REDRAWS)]
    return bool(bars) and bars[-1].code.co_name != "write"


class Printed:
    """Stands in for standard output and error."""

    def __init__(self, record: ProcessRecord, moment: Callable[[], Moment | None]) -> None:
        self._record, self._moment = record, moment
        self._stream: TextIO = sys.stdout
        self._text = ""
        self._count: Counter[object] = Counter()
        sys.stdout = sys.stderr = self

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if (moment := self._moment()) is not None and len(self._record.printed) < MAX_NUMBERS:
            frames = list(frames_in_fit())
            if not _draws_a_bar(frames) and "\r" not in text:
                *whole, self._text = (self._text[:MAX_LINE] + text).split("\n")
                for printed in whole:
                    self._note(printed[:MAX_LINE], frames, moment)
        return self._stream.write(text)

    def _note(self, text: str, frames: list[stack.Frame], moment: Moment) -> None:
        if (line := stack.users_line(frames)) is None:
            return
        words = re.sub(r"\s", "", _NUMBER.sub("#", text))
        self._count[line, words] += 1
        for place, found in enumerate(_NUMBER.finditer(text)):
            if not _TIMING.match(text, found.end() - 1):
                unit = 10.0 ** int(Decimal(found[0]).as_tuple().exponent) if found[1] or found[2] else 0.0
                label = re.findall(r"[A-Za-z][\w@/-]{0,40}", text[: found.start()])[-1:] or ["number"]
                at = PrintedAt(line, words, self._count[line, words], place)
                self._record.printed[at] = PrintedNumber(float(found[0]), unit, label[0], moment)
