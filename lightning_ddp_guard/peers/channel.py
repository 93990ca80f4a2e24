"""Rounds over the store: every rank hands in one text, and rank 0 publishes one verdict.

The training process group is never used: a collective of the guard's would pair with a stray one of the user's,
and corrupt both.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from torch.distributed import Store

from lightning_ddp_guard.peers.connection import GaveUp, StoreConnection

Answer = TypeVar("Answer")
Condition = Callable[[], bool]
MAX_MISSED = 32  # rounds whose records rank 0 still looks for

# A round's verdict key is first set to one of these, by whoever comes first, so that all ranks act alike.
_MET, _MISSED = b"met", b"missed"


def after(seconds: float) -> Condition:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


class Channel:
    """Rounds are named, not numbered, so a round that one rank never holds does not shift the later ones."""

    def __init__(self, connection: StoreConnection, prefix: str, rank: int, world_size: int) -> None:
        self.connection, self.prefix, self.rank, self.world_size = connection, prefix, rank, world_size
        self.judge_late: Callable[[list[str]], None] = lambda _: None  # gets the texts of a missed round
        self._missed: dict[str, str | None] = {}  # on rank 0: its own text, until the round is judged
        self._spent_keys: list[str] = []

    def key(self, name: str, part: str) -> str:
        return f"{self.prefix}/{name}/{part}"

    def exchange(
        self, name: str, text: str, judge: Callable[[list[str]], str], too_late: Condition, give_up: Condition
    ) -> str | None:
        """The verdict, or None on every rank if one was `too_late`. `judge` runs on rank 0."""
        if self.rank == 0:
            return self._lead(name, text, judge, too_late, give_up)

        def hand_in(store: Store) -> None:
            store.append(self.key(name, "records"), f"{self.rank} {text}\n")  # type: ignore[attr-defined]
            store.add(self.key(name, "count"), 1)

        def read(store: Store) -> bytes | None:
            verdict = self._verdict(store, name)
            return None if verdict == _MET else verdict

        self.connection.ask(hand_in, give_up)
        verdict = self._poll(read, too_late, give_up) or self._decide(name, _MISSED, give_up)
        if verdict == _MET:
            verdict = self._poll(read, lambda: False, give_up) or _MISSED
        return None if verdict == _MISSED else verdict.decode()

    def _lead(
        self, name: str, text: str, judge: Callable[[list[str]], str], too_late: Condition, give_up: Condition
    ) -> str | None:
        self.catch_up(give_up)
        entries = self._poll(lambda store: self._entries(store, name) or self._verdict(store, name), too_late, give_up)
        if self._decide(name, _MET if entries else _MISSED, give_up) != _MET or not entries:
            self._missed[name] = text
            self._forget(list(self._missed)[:-MAX_MISSED], give_up)
            return None
        # Every rank has come, so every rank is past the earlier rounds.
        self.catch_up(give_up)
        self._forget(list(self._missed), give_up)
        verdict = judge(_in_rank_order(text, entries))
        spent = [*self._spent_keys, self.key(name, "records"), self.key(name, "count")]
        self._spent_keys = [self.key(name, "verdict")]

        def publish(store: Store) -> None:
            store.set(self.key(name, "verdict"), verdict)
            for key in spent:
                store.delete_key(key)

        self.connection.ask(publish, give_up)
        return verdict

    def catch_up(self, give_up: Condition) -> None:
        """On rank 0: have the missed rounds judged whose texts have all come by now."""
        if waiting := {name: own for name, own in self._missed.items() if own is not None}:
            arrived = self.connection.ask(lambda store: [self._entries(store, name) for name in waiting], give_up)
            for (name, own), entries in zip(waiting.items(), arrived):
                if entries:
                    self._missed[name] = None
                    self.judge_late(_in_rank_order(own, entries))

    def release(self, name: str, give_up: Condition) -> None:
        """Let go whoever waits in this round, now or later, unless all have met. Any thread may."""
        self._decide(name, _MISSED, give_up)

    def leftover_keys(self) -> list[str]:
        return [*self._spent_keys, *self._keys_of(list(self._missed))]

    def _keys_of(self, names: list[str]) -> list[str]:
        return [self.key(name, part) for name in names for part in ("records", "count", "verdict")]

    def _forget(self, names: list[str], give_up: Condition) -> None:
        if keys := self._keys_of(names):
            self._missed = {name: own for name, own in self._missed.items() if name not in names}
            self.connection.ask(lambda store: [store.delete_key(key) for key in keys], give_up)

    def _verdict(self, store: Store, name: str) -> bytes | None:
        return store.get(self.key(name, "verdict")) if store.check([self.key(name, "verdict")]) else None

    def _entries(self, store: Store, name: str) -> bytes | None:
        complete = store.add(self.key(name, "count"), 0) == self.world_size - 1
        return store.get(self.key(name, "records")) if complete else None

    def _decide(self, name: str, fate: bytes, give_up: Condition) -> bytes:
        key = self.key(name, "verdict")
        return self.connection.ask(lambda store: store.compare_set(key, "", fate.decode()), _after_grace(give_up))

    def _poll(
        self, request: Callable[[Store], Answer | None], too_late: Condition, give_up: Condition
    ) -> Answer | None:
        """Ask until there is an answer. Pauses grow with the wait, so a long one costs the store little."""
        start, last_look = time.perf_counter(), False
        shortest = 2e-5 * (1 if self.rank == 0 else self.world_size)
        while not (answer := self.connection.ask(request, _after_grace(give_up))) and not too_late():
            if last_look:
                raise GaveUp
            last_look = give_up()  # the reason to give up may be that rank 0 has answered and left
            time.sleep(min(max(shortest, (time.perf_counter() - start) / 8), max(0.05, shortest)))
        return answer


def _after_grace(give_up: Condition) -> Condition:
    """A request that is under way gets a moment to finish."""
    grace_over = after(1)
    return lambda: grace_over() and give_up()


def _in_rank_order(own: str, entries: bytes) -> list[str]:
    lines = (line.partition(" ") for line in entries.decode().splitlines())
    return [own, *(text for _, _, text in sorted(lines, key=lambda line: int(line[0])))]
