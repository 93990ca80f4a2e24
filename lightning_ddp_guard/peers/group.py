"""The ranks of one stage, as the main thread deals with them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch.distributed import Store

from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.ranks import named
from lightning_ddp_guard.core.status import Progress, RankStatus, Wait
from lightning_ddp_guard.peers import codec, exceptions
from lightning_ddp_guard.peers.channel import Channel, after
from lightning_ddp_guard.peers.connection import GaveUp, StoreConnection, StoreLost
from lightning_ddp_guard.peers.heartbeat import Heartbeat
from lightning_ddp_guard.peers.rounds import Patience
from lightning_ddp_guard.peers.watchdog import Diagnose, Watchdog
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.live import SECONDS_TO_WRITE, LiveReport
from lightning_ddp_guard.taps import process_group
from lightning_ddp_guard.taps.tap import Taps

Decide = Callable[[list[str]], str]  # on rank 0: from every rank's text to the verdict


class Alone:
    """One process: every round is over at once."""

    ended_by_watchdog = False

    def roll_call(self, text: str, decide: Decide) -> str | None:
        return decide([text])

    def begin(self, hang_timeout: float, diagnose: Diagnose, judge_late: Callable[[list[str]], None]) -> None: ...

    def can_meet(self) -> bool:
        return True

    def meet(self, point: str, text: str, decide: Decide, wait: Wait) -> str | None:
        return decide([text])

    def stop_checks(self, reason: str) -> None: ...

    def share_error(self, error: BaseException) -> DDPGuardError | None:
        return None

    def expect_the_end(self) -> None: ...

    def judge_what_came_late(self) -> None: ...

    def close(self, rank_zero_is_slow: bool) -> None: ...


class Peers:
    """Made before a barrier of the job's own, so that after it a missing status is a missing guard."""

    def __init__(
        self,
        job: Job,
        progress: Progress,
        report: LiveReport,
        taps: Taps,
        hang_timeout: float,
        kill: Callable[[], None],
    ) -> None:
        self._job, self._progress, self._report = job, progress, report
        self._rank, self._world_size = job.topology.rank, job.topology.world_size
        self._timeout = process_group.timeout_seconds(job.device)
        self._connection = StoreConnection(process_group.default_store())
        self._channel = Channel(self._connection, "", self._rank, self._world_size)
        self._heartbeat = Heartbeat(self._connection, job, progress, hang_timeout)
        self._heartbeat.collectives.attach(taps, self._progress.collective_lines)
        self._watchdog = Watchdog(self._heartbeat, self._channel, report, kill)
        self._patience = Patience(self._timeout)
        self._held: Counter[str] = Counter()  # rounds of each point since the latest batch began
        self._held_at = 0

    @property
    def ended_by_watchdog(self) -> bool:
        return bool(self._watchdog.fatal)

    def roll_call(self, text: str, decide: Decide) -> str | None:
        """The first round. None where a rank has no guard, and then no round follows."""
        verdict, reason = None, "not every rank answered the guard"
        with suppress(GaveUp, StoreLost):
            missing = self._absent(range(self._world_size if self._rank == 0 else 1))
            if missing and (self._rank == 0 or self._absent([self._rank - 1])):
                self._report.speaks = True
                reason = f"the guard is not on {named(missing)}"
            if self._rank == 0 or not missing:
                verdict = self._first_round(text, decide, expected=not missing)
        if verdict is None:
            self._watchdog.disbanded = True
            self._report.say(f"warning: {reason}, so nothing is checked. The job goes on.")
            self._report.enter((), [(rule, "skipped", reason) for rule in self._report.document.checks])
        return verdict

    def _absent(self, ranks: Sequence[int]) -> list[int]:
        def look(store: Store) -> list[int]:
            everyone = store.check([self._heartbeat.key(rank) for rank in ranks])
            return [] if everyone else [rank for rank in ranks if not store.check([self._heartbeat.key(rank)])]

        return self._connection.ask(look, after(self._timeout))

    def _first_round(self, text: str, decide: Decide, expected: bool) -> str | None:
        expired = after(self._timeout)
        leader = codec.decode(
            self._connection.ask(lambda store: store.get(self._heartbeat.key(0)), expired), RankStatus
        )
        self._channel.prefix = f"ddp_guard/{leader.run}"
        # A status may be left from an earlier attempt, by a rank that has no guard now and waits in DDP.
        too_late = after(min(self._timeout / 2, max(self._heartbeat.hang_timeout, 60)) if expected else -1)
        verdict = self._channel.exchange("roll-call", text, decide, too_late, expired)
        if verdict is not None and self._rank != 0:
            self._heartbeat.seen[0] = leader  # the round proves that this status is no earlier attempt's
        return verdict

    def begin(self, hang_timeout: float, diagnose: Diagnose, judge_late: Callable[[list[str]], None]) -> None:
        self._heartbeat.hang_timeout = hang_timeout
        self._channel.judge_late = judge_late
        self._watchdog.diagnose = diagnose

    def can_meet(self) -> bool:
        self.raise_if_stopped()
        # A signal handler may interrupt a round, and must not begin another.
        return not (self._disbanded() or self._progress.round[0])

    def _disbanded(self) -> bool:
        # After SIGTERM ranks stop at different places, and every second belongs to the job.
        return self._watchdog.disbanded or self._job.terminating

    def meet(self, point: str, text: str, decide: Decide, wait: Wait) -> str | None:
        """The verdict, or None where the ranks did not come together."""
        progress = self._progress
        if self._held_at != progress.count:
            self._held_at, self._held = progress.count, Counter()
        self._held[point] += 1
        name = f"{point}/{progress.count}/{self._held[point]}"
        wait, seconds = self._patience.limit(point, progress.count, wait)
        expired = after(max(self._timeout, 2 * SECONDS_TO_WRITE))
        progress.tick += 1
        progress.round = name, wait
        try:
            verdict = self._channel.exchange(
                name, text, decide, after(seconds), lambda: self.ended_by_watchdog or self._disbanded() or expired()
            )
        except (GaveUp, StoreLost):
            self.raise_if_stopped()
            if expired():
                self.stop_checks(f"rank {self._rank} got no answer from rank 0's store")
            self._watchdog.disbanded = True
            return None
        finally:
            progress.round = "", wait
            progress.tick += 1
        self._patience.note(point, progress.count, met=verdict is not None)
        return verdict

    def raise_if_stopped(self) -> None:
        if self._watchdog.fatal:
            raise DDPGuardError(self._watchdog.fatal)

    def stop_checks(self, reason: str) -> None:
        """No more rounds, on any rank."""
        self._watchdog.disbanded = True
        self._heartbeat.checks_off = reason
        self._watchdog.poke()

    def share_error(self, error: BaseException) -> DDPGuardError | None:
        """Let the other ranks know, or learn from them. Returns the guard's error where that is the real cause."""
        watchdog = self._watchdog
        if isinstance(error, DDPGuardError) or watchdog.diagnose is None:
            return None
        innocent, summary = process_group.is_broken_connection(error), exceptions.summary_of(error, self._rank)
        self._heartbeat.error = None if innocent else summary
        self._progress.ending = "broken" if innocent else "raised"
        watchdog.poke()
        if summary.is_exit:
            if not self._job.terminating:
                watchdog.explained.wait(3 * self._heartbeat.period)  # for rank 0 to write the report
            return None
        watchdog.explained.wait(2 * self._heartbeat.patience + 1)
        first = watchdog.first_error
        if innocent and first and first.raised and first.raised_alone and self._rank != 0:
            effect = f"What follows on rank {self._rank} is its effect."
            terminal.show(terminal.remark(f"{first.raised.describe()}\n{effect}"))
        elif not innocent and first is None:  # rank 0 could not say it
            terminal.show(terminal.remark(summary.describe()))
        return DDPGuardError(watchdog.fatal) if innocent and watchdog.fatal else None

    def expect_the_end(self) -> None:
        self._heartbeat.finishing = True

    def judge_what_came_late(self) -> None:
        with suppress(GaveUp, StoreLost):
            self._channel.catch_up(after(2))

    def close(self, rank_zero_is_slow: bool) -> None:
        """While rank 0 writes to a slow folder, the others must not run ahead into a collective that times out."""
        if rank_zero_is_slow and self._rank != 0 and self._progress.ending == "finished":
            self._watchdog.rank_zero_left.wait(SECONDS_TO_WRITE)
        self._watchdog.close()
        keys = []
        if self._rank == 0 and self._watchdog.diagnose:  # where the ranks never met, another may still be reading
            keys = self._channel.leftover_keys()
            if all(status.gone for status in self._heartbeat.seen.values()):
                keys += [self._heartbeat.key(rank) for rank in range(self._world_size)]
        with suppress(GaveUp, StoreLost):
            self._connection.ask(lambda store: [store.delete_key(key) for key in keys], after(2))
        self._connection.close()
