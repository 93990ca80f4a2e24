"""Telling the exception that ended a job from those that it caused on the other ranks."""

import time
import traceback
from collections.abc import Mapping

from lightning_ddp_guard.core.status import Notice, RaisedError, RankStatus
from lightning_ddp_guard.core.text import shorten
from lightning_ddp_guard.taps import stack

MAX_TRACEBACK = 4000


def summary_of(error: BaseException, rank: int) -> RaisedError:
    frames = list(stack.frames_of(traceback.walk_tb(error.__traceback__)))
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__, limit=-8))
    return RaisedError(
        rank=rank,
        type=type(error).__name__,
        message=shorten(traceback.format_exception_only(error)[-1].partition(": ")[2].strip(), 300),
        where=str(stack.users_line(reversed(frames)) or (frames[-1].code.co_name if frames else "an unknown place")),
        traceback=text[-MAX_TRACEBACK:].rstrip(),
        is_exit=not isinstance(error, Exception),
        time=time.time(),
    )


class FirstError:
    """On rank 0's watchdog."""

    def __init__(self) -> None:
        self._first: tuple[float, RaisedError] | None = None
        self._told = False

    def notice(self, statuses: Mapping[int, RankStatus], grace: float) -> Notice | None:
        """Once. Other ranks get `grace` seconds to raise its like, which would make it unremarkable."""
        errors = [status.error for status in statuses.values() if status.error]
        if self._told or not errors:
            return None
        self._first = self._first or (time.monotonic(), min(errors, key=lambda error: error.time))
        since, first = self._first
        everyone = len(errors) == len(statuses) and len({error.type for error in errors}) == 1
        alone = not (everyone or first.is_exit)
        if alone and time.monotonic() - since < grace:
            return None
        self._told = True
        return Notice(raised=first, raised_alone=alone)
