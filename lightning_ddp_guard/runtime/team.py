"""The ranks of one stage, as the main thread deals with them."""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard.compat import loops, process_group
from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.core.ranks import named
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.runtime.channel import Channel, encode, until
from lightning_ddp_guard.runtime.coordinator import Coordinator
from lightning_ddp_guard.runtime.heartbeat import Heartbeat
from lightning_ddp_guard.runtime.ledger import Ledger
from lightning_ddp_guard.runtime.line import GaveUp, Line, StoreLost
from lightning_ddp_guard.runtime.watchdog import Triage, Watchdog

if TYPE_CHECKING:
    from lightning_ddp_guard.runtime.run import Run

Judge = Callable[[list[Any]], Any]
SECONDS_TO_SHOW_LIFE = 10


class GuardTimeout(RuntimeError):
    """A wait in the guard lasted as long as the process group lets a collective last."""


class Alone:
    """One process: every round is over at once."""

    def roll_call(self, record: Any, judge: Judge, triage: Triage) -> Any:
        return self.meet("roll-call", record, judge, False)

    def can_meet(self, point: str) -> bool:
        return True

    def meet(self, point: str, record: Any, judge: Judge, closing: bool) -> Any:
        return json.loads(encode(judge([json.loads(encode(record))])))

    def raise_if_stopped(self) -> None: ...

    def expect_the_end(self) -> None: ...

    def close(self) -> None: ...


class Team:
    """Made before Lightning's `post_setup` barrier, so that after it a missing pulse is a missing guard."""

    def __init__(self, run: "Run", ledger: Ledger, hang_timeout: float) -> None:
        self._run, self._ledger = run, ledger
        self._timeout = process_group.timeout_seconds(run.trainer.strategy.root_device)
        self._line = Line(process_group.default_store())
        self.heartbeat = Heartbeat(self._line, run.position, run.rank, run.world_size, hang_timeout)
        self.watchdog = Watchdog(self.heartbeat, ledger, run.trainer)
        self._channel = Channel(self._line, "", run.rank, run.world_size)
        self._held: Counter[str] = Counter()  # rounds of each point since the latest batch began
        self._held_at = 0

    def roll_call(self, record: Any, judge: Judge, triage: Triage) -> Any:
        """The first round. None where a rank has no guard, and then no round follows."""
        rank, verdict = self._run.rank, None
        with suppress(GaveUp, StoreLost):
            verdict = self._first_round(record, judge)
        if verdict is None:
            self.watchdog.broken_up = True
            return None
        self.watchdog.coordinator = Coordinator(self._channel) if rank == 0 else None
        self.watchdog.triage = triage
        return verdict

    def _first_round(self, record: Any, judge: Judge) -> Any:
        rank, expired = self._run.rank, until(self._timeout)

        def give_up() -> bool:
            # A pulse that never changes was left by an earlier attempt.
            silences = [pulse.get("silent", 0) for pulse in list(self.heartbeat.seen.values())]
            return expired() or max(silences, default=0) > SECONDS_TO_SHOW_LIFE

        def absent(ranks: range) -> list[int]:
            def look(store: Any) -> list[int]:
                everyone = store.check([self.heartbeat.key(r) for r in ranks])
                return [] if everyone else [r for r in ranks if not store.check([self.heartbeat.key(r)])]

            return self._line.ask(look, expired)

        missing = absent(range(self._run.world_size if rank == 0 else 1))
        if missing and (rank == 0 or absent(range(rank - 1, rank))):
            reason = f"the guard is not on {named(missing)}"
            terminal.show(terminal.remark(f"warning: {reason}, so nothing is checked. The job goes on."))
            self._ledger.speaks = True
            self._ledger.enter((), [(rule, "skipped", reason) for rule in self._ledger.report.checks])
        if missing and rank != 0:
            return None
        leader = json.loads(self._line.ask(lambda store: store.get(self.heartbeat.key(0)), expired))
        self._channel.prefix = f"ddp_guard/{leader['run']}"
        try:
            verdict = None if missing else self._channel.exchange("roll-call", record, judge, give_up)
        finally:
            if rank == 0:  # does nothing where the round was judged
                self._channel.abandon("roll-call", expired)
        if verdict is not None and rank != 0:
            self.heartbeat.seen[0] = leader  # the round proves that this pulse is no earlier attempt's
        return verdict

    def can_meet(self, point: str) -> bool:
        self.raise_if_stopped()
        return not (self._disbanded() or point in self.watchdog.muted)

    def _disbanded(self) -> bool:
        # After SIGTERM ranks stop at different places, and every second belongs to the job.
        return self.watchdog.broken_up or loops.received_sigterm(self._run.trainer)

    def meet(self, point: str, record: Any, judge: Judge, closing: bool) -> Any:
        if not self.can_meet(point):
            return None
        position = self._run.position
        if self._held_at != self._run.count:
            self._held_at, self._held = self._run.count, Counter()
        self._held[point] += 1
        position.tick += 1
        position.round = f"{point}/{self._run.count}/{self._held[point]}"
        deadline = time.monotonic() + self._timeout

        def give_up() -> bool:
            return bool(self.watchdog.fatal) or self._disbanded() or time.monotonic() > deadline

        try:
            return self._channel.exchange(position.round, record, judge, give_up)
        except (GaveUp, StoreLost):
            self.raise_if_stopped()
            if time.monotonic() > deadline and not closing:
                raise GuardTimeout(
                    f"Timed out waiting {self._timeout:g} s, the process group's timeout, for the other ranks"
                    f" at '{point}'. The next collective would have timed out the same way."
                ) from None
            self.watchdog.broken_up = True
            return None
        finally:
            position.round = ""
            position.tick += 1

    def raise_if_stopped(self) -> None:
        if self.watchdog.fatal:
            raise DDPGuardError(self.watchdog.fatal)

    def expect_the_end(self) -> None:
        self.heartbeat.finishing = True

    def close(self) -> None:
        self.watchdog.close()
        keys = self._channel.leftover_keys() if self._run.rank == 0 else []
        if self.watchdog.triage is None:
            keys = []  # the ranks never met, and another may still be reading
        elif self._run.rank == 0 and all(pulse.get("gone") for pulse in self.heartbeat.seen.values()):
            keys += [self.heartbeat.key(rank) for rank in range(self._run.world_size)]
        with suppress(GaveUp, StoreLost):
            self._line.ask(lambda store: [store.delete_key(key) for key in keys], until(2))
        self._line.close()
