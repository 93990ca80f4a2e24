"""Writing this rank's pulse to the store, and reading the others'."""

import itertools
import json
import threading
import time
import uuid
from typing import Any

from lightning_ddp_guard.compat import process_group
from lightning_ddp_guard.runtime.channel import encode, until
from lightning_ddp_guard.runtime.line import GaveUp, Line, StoreLost
from lightning_ddp_guard.runtime.pulse import Position, Pulse, process_state, this_process, whereabouts

SECONDS_FOR_THE_FIRST_BEAT = 60
_stages = itertools.count()  # a rank may begin its next stage while rank 0 is still in this one


class Heartbeat:
    """Made on the main thread. After that only the watchdog's thread calls it."""

    def __init__(self, line: Line, position: Position, rank: int, world_size: int, hang_timeout: float) -> None:
        self.line, self.position, self.rank, self.world_size = line, position, rank, world_size
        self.hang_timeout = hang_timeout
        self.extras: Pulse = {"run": uuid.uuid4().hex[:12], "notices": [], "error": None, "gone": False}
        self.own: Pulse = {}
        self.seen: dict[int, Pulse] = {}
        self.store_lost = False
        self.finishing = False  # the stage's last rounds have come, so a rank that is gone may just be done
        self._main = threading.get_ident()
        self._stage = next(_stages)
        self._beats = 0
        self._clock = time.monotonic()
        self._elapsed = self._idle = 0.0
        self._tick = -1
        self._counts: dict[str, tuple[int, int]] | None = None
        self._whereabouts: Pulse = {}

    def key(self, rank: int) -> str:
        return f"ddp_guard/pulse/{self._stage}/{rank}"

    @property
    def period(self) -> float:
        """Rank 0 reads every pulse, so large jobs beat more slowly."""
        return max(0.05, min(max(0.25, self.world_size / 256), 5, self.hang_timeout / 8))

    @property
    def patience(self) -> float:
        """How long a rank must stand still to count as waiting."""
        return max(min(2, self.hang_timeout * 0.6), 3 * self.period)

    def beat(self) -> None:
        now = time.monotonic()
        # A gap means that this process was suspended, probably with all the others.
        self._elapsed, self._clock = min(now - self._clock, 2 * self.period + 1), now
        self._note_progress()
        self._beats += 1
        fields = {"beat": self._beats, "idle": round(self._idle, 2), "process": this_process()}
        text = encode({**vars(self.position), **fields, **self._whereabouts, **self.extras})
        self.own = json.loads(text)  # as the others see it
        # The first pulse must arrive, or the guard would seem absent; so must the last, or the rank dead.
        seconds = SECONDS_FOR_THE_FIRST_BEAT if self._beats == 1 else 2 if self.extras["gone"] else 0.5
        key = self.key(self.rank)
        self._ask(lambda store: (store.set(key, text), seconds > 1 and store.check([key])), seconds)

    def _note_progress(self) -> None:
        # Collectives count too: a Tuner or a user's own loop makes progress without any hook.
        tick = self.position.tick
        counts = process_group.collective_counts() if tick == self._tick else None
        if tick != self._tick or (self._counts is not None and counts != self._counts):
            self._idle, self._whereabouts = 0.0, {}
        else:
            self._idle += self._elapsed
        self._tick, self._counts = tick, counts
        if counts is not None and (self._idle >= 0.7 * self.patience or self.position.ending == "broken"):
            self._whereabouts = whereabouts(self._main, counts, self._whereabouts)

    def read(self, ranks: range) -> dict[int, Pulse]:
        """The latest pulses. One that has not changed, or could not be read, has been silent that much longer."""
        keys = [self.key(rank) for rank in ranks]
        texts = self._ask(lambda store: store.check(keys) and store.multi_get(keys))
        for index, rank in enumerate(ranks):
            before = self.seen.get(rank, {})
            pulse: Pulse = json.loads(texts[index]) if texts else before
            if (pulse.get("beat"), pulse.get("run")) == (before.get("beat"), before.get("run")):
                pulse["silent"] = before.get("silent", 0) + self._elapsed
                if "process" in pulse and not pulse.get("gone"):
                    pulse["state"] = process_state(*pulse["process"])
                    if self.finishing and (pulse["state"] == "dead" or self.store_lost):
                        pulse.update({"state": "", "gone": True})
            self.seen[rank] = pulse
        return {rank: self.seen[rank] for rank in ranks} | {self.rank: self.own}

    def _ask(self, request: Any, seconds: float = 0.5) -> Any:
        try:
            return self.line.ask(request, until(max(self.period, seconds)))
        except StoreLost:
            self.store_lost = True
        except GaveUp:
            pass
        return None
