"""What rank 0's watchdog makes of everyone's pulse: who raised, and which rounds can never complete."""

import time
from collections import Counter
from typing import Any

from lightning_ddp_guard.runtime.channel import Channel, until
from lightning_ddp_guard.runtime.pulse import Pulse, waits

ABANDONED_BEFORE_MUTING = 2


class Coordinator:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._abandoned: Counter[str] = Counter()
        self._first_error: tuple[float, dict[str, Any]] | None = None
        self._error_told = False

    def first_error(self, pulses: dict[int, Pulse], grace: float) -> dict[str, Any] | None:
        """Once: the first exception. It is `loud` unless every rank raised its like, or it is an exit."""
        errors = [error for pulse in pulses.values() if (error := pulse.get("error"))]
        if self._error_told or not errors:
            return None
        self._first_error = self._first_error or (time.monotonic(), min(errors, key=lambda e: e["time"]))
        since, first = self._first_error
        everyone = len(errors) == len(pulses) and len({error["type"] for error in errors}) == 1
        if not (everyone or first["exit"]) and time.monotonic() - since < grace:
            return None
        self._error_told = True
        return first | {"loud": not (everyone or first["exit"]), "everyone": everyone}

    def release_rounds(self, pulses: dict[int, Pulse], patience: float) -> list[str]:
        """Abandon each round that lacks a rank which cannot come. Returns the points to hold no more.

        A rank that waits elsewhere may be waiting for those in the round, as it would not without the guard.
        """
        stuck = [pulse for pulse in pulses.values() if waits(pulse) and pulse.get("idle", 0) >= patience]
        left = any(pulse.get("gone") or pulse.get("ending") for pulse in pulses.values())
        places, muted = {pulse.get("round", "") for pulse in stuck}, []
        for name in places - {""} if len(places) > 1 or left else ():
            if self._channel.abandon(name, until(patience)):
                point = name.partition("/")[0]
                self._abandoned[point] += 1
                if self._abandoned[point] == ABANDONED_BEFORE_MUTING:
                    muted.append(point)
        return muted
