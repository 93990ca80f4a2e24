"""The observers and repairs of one stage on this rank, and what becomes of their errors."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.core.text import shorten
from lightning_ddp_guard.engine.observer import Observer, Participant
from lightning_ddp_guard.taps import memory, process_group
from lightning_ddp_guard.taps.tap import Account, Taps

Failure = tuple[str, str]  # "skipped" or "crashed", and the reason


def failure_from(error: Exception, rank: int) -> Failure:
    """Raises again what belongs to the job: the guard's own verdict, and the loss of a peer."""
    if isinstance(error, DDPGuardError) or process_group.is_broken_connection(error):
        raise error
    if isinstance(error, Unavailable):
        return "skipped", str(error)
    # The message could quote a sample, so the report gets the place alone.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('lightning_ddp_guard/')[2]}:{frame.lineno}"
    return "crashed", shorten(f"{type(error).__name__} on rank {rank}, at {place}", 200)


@dataclass
class Member:
    kind: type[Participant]
    settings: Settings
    taps: Taps
    participant: Participant | None = None  # None until it is made, and if that failed
    dismissed: bool = False


class Roster:
    def __init__(self, rank: int, taps: Taps) -> None:
        self._rank, self._taps = rank, taps
        self.members: dict[str, Member] = {}
        self.failures: dict[str, Failure] = {}  # on this rank, and not yet known to all

    def enlist(self, kind: type[Participant], settings: Settings, make: Callable[[Taps], Participant]) -> None:
        account = Account(self._taps.account.meter, functools.partial(self.fail, kind.__name__))
        member = self.members[kind.__name__] = Member(kind, settings, self._taps.nested(account))
        member.participant = member.taps.contain(make)(member.taps)

    def active(self) -> list[tuple[str, Participant]]:
        members = list(self.members.items())
        return [(name, m.participant) for name, m in members if m.participant and not m.taps.account.silenced]

    def fail(self, name: str, error: Exception) -> None:
        member = self.members[name]
        if issubclass(member.kind, Observer) and memory.is_out_of_memory(error):
            return  # it gives no record this time, which puts its audit off
        failure = failure_from(error, self._rank)
        member.taps.account.silenced = True
        if not member.dismissed:
            self.failures.setdefault(name, failure)

    def dismiss(self, name: str) -> None:
        """On all ranks at the same point, so that a repair is undone in step."""
        if member := self.members.get(name):
            member.dismissed = member.taps.account.silenced = True
            self.failures.pop(name, None)
            member.taps.remove()

    def end_watch(self) -> None:
        for member in self.members.values():
            if member.participant:
                member.participant.batch_taps.remove()
