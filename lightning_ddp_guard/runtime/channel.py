"""Rounds over the store: every rank hands in one record, and rank 0 publishes one verdict.

All of it is JSON. The training process group is never used: a collective of the guard's would pair with
a stray one of the user's, and corrupt both.
"""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

from lightning_ddp_guard.runtime.line import GaveUp, Line

GiveUp = Callable[[], bool]


def encode(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=str)


def until(seconds: float) -> GiveUp:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def _after_grace(give_up: GiveUp) -> GiveUp:
    """A request that is under way gets a moment to finish."""
    grace_over = until(1)
    return lambda: grace_over() and give_up()


class Channel:
    """Rounds are named, not numbered, so a round that one rank misses does not shift the later ones."""

    def __init__(self, line: Line, prefix: str, rank: int, world_size: int) -> None:
        self.line, self.prefix, self.rank, self.world_size = line, prefix, rank, world_size
        self._spent_keys: list[str] = []
        # Rank 0's main thread and its watchdog decide a round's fate under this lock.
        self._fate = threading.Lock()
        self._judged = ""
        self._abandoned: set[str] = set()

    def key(self, *parts: object) -> str:
        return "/".join(map(str, (self.prefix, *parts)))

    def exchange(self, name: str, record: Any, judge: Callable[[list[Any]], Any], give_up: GiveUp) -> Any:
        """The verdict, or None for a round that was abandoned. `judge` runs on rank 0."""
        if self.rank == 0:
            return self._lead(name, record, judge, give_up)
        entry, verdict = f"[{self.rank},{encode(record)}],", self.key(name, "verdict")

        def hand_in(store: Any) -> None:
            store.append(self.key(name, "records"), entry)
            store.add(self.key(name, "count"), 1)

        self.line.ask(hand_in, give_up)
        return json.loads(self.poll(lambda store: store.check([verdict]) and store.get(verdict), give_up))

    def _lead(self, name: str, record: Any, judge: Callable[[list[Any]], Any], give_up: GiveUp) -> Any:
        records, count, verdict = (self.key(name, part) for part in ("records", "count", "verdict"))

        def collect(store: Any) -> Any:
            return name in self._abandoned or (store.add(count, 0) == self.world_size - 1 and store.get(records))

        entries = self.poll(collect, give_up)
        with self._fate:
            if name in self._abandoned:
                return None
            self._judged = name
        others = sorted(json.loads(b"[" + entries[:-1] + b"]"), key=lambda entry: entry[0])
        text = encode(judge([json.loads(encode(record)), *(entry[1] for entry in others)]))
        # Every rank has come, so every rank has read the verdict before this one.
        spent, self._spent_keys = [*self._spent_keys, records, count], [verdict]

        def publish(store: Any) -> None:
            store.set(verdict, text)
            for key in spent:
                store.delete_key(key)

        self.line.ask(publish, give_up)
        return json.loads(text)

    def abandon(self, name: str, give_up: GiveUp) -> bool:
        """Release whoever waits in this round, now or later. For rank 0's watchdog."""
        with self._fate:
            if name == self._judged or name in self._abandoned:
                return False
            self._abandoned.add(name)
        self.line.ask(lambda store: store.set(self.key(name, "verdict"), "null"), give_up)
        return True

    def leftover_keys(self) -> list[str]:
        parts = ("records", "count", "verdict")
        return [*self._spent_keys, *(self.key(name, part) for name in self._abandoned for part in parts)]

    def poll(self, request: Callable[[Any], Any], give_up: GiveUp) -> Any:
        """Ask until the answer is true. Pauses grow with the wait, so a long one costs the store little."""
        start, last_look = time.perf_counter(), False
        shortest = 2e-5 * (1 if self.rank == 0 else self.world_size)
        while not (answer := self.line.ask(request, _after_grace(give_up))):
            if last_look:
                raise GaveUp
            last_look = give_up()  # the reason to give up may be that rank 0 has answered and left
            time.sleep(min(max(shortest, (time.perf_counter() - start) / 8), max(0.05, shortest)))
        return answer
