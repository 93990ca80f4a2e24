"""The thread that speaks for a rank whose main thread cannot. It reads no tensor and touches no device."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.status import Notice, RankStatus
from lightning_ddp_guard.peers.channel import Channel, after
from lightning_ddp_guard.peers.connection import GaveUp, StoreLost
from lightning_ddp_guard.peers.exceptions import FirstError
from lightning_ddp_guard.peers.heartbeat import SECONDS_FOR_THE_FIRST_BEAT, Heartbeat
from lightning_ddp_guard.peers.rounds import rounds_to_release
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.live import LiveReport

Diagnose = Callable[[Mapping[int, RankStatus]], Notice]  # its findings, and the fatal ones

ALWAYS_READ_UP_TO = 64  # ranks; above that, rank 0 reads the others only while it stands still itself
SECONDS_TO_RAISE = 2.5
SECONDS_TO_LET_GO = 15  # a rank answers within a beat, unless something holds its interpreter lock


class Watchdog:
    """Rank 0 reads every status and adds notices to its own, which is the one that the others read."""

    def __init__(
        self, heartbeat: Heartbeat, channel: Channel, report: LiveReport, kill_other_ranks: Callable[[], None]
    ) -> None:
        self._heartbeat, self._channel, self._report = heartbeat, channel, report
        self._kill_other_ranks = kill_other_ranks
        self.diagnose: Diagnose | None = None  # the main thread sets it once the ranks have met
        # The main thread reads these.
        self.fatal: Sequence[Finding] = ()
        self.first_error: Notice | None = None
        self.disbanded = False  # a rank has left: hold no more rounds
        self.explained = threading.Event()  # the reason for that is known
        self.rank_zero_left = threading.Event()

        self._errors = FirstError()
        self._heard = 0
        self._exit_at: float | None = None
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ddp-guard-watchdog", daemon=True)
        heartbeat.beat(confirm_within=SECONDS_FOR_THE_FIRST_BEAT)
        self._thread.start()

    def poke(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closing = True
        self.poke()
        self._thread.join(2 * SECONDS_TO_LET_GO)

    def _watch(self) -> None:
        heartbeat = self._heartbeat
        try:
            while not self._closing:
                self._wake.wait(heartbeat.period)
                self._wake.clear()
                if not self._closing and not heartbeat.gone:
                    heartbeat.beat()
                    with suppress(GaveUp, StoreLost):
                        self._lead() if heartbeat.rank == 0 else self._follow()
                if self._exit_at is not None and time.monotonic() > self._exit_at and not self._closing:
                    self._end_process()
        except Exception as error:
            self.disbanded = True
            reason = heartbeat.checks_off = f"{type(error).__name__} in the watchdog of rank {heartbeat.rank}"
            self._report.enter((), [(rule, "crashed", reason) for rule in ("collective-mismatch", "stalled-rank")])
            terminal.show(terminal.remark(f"the watchdog crashed ({error!r}); checks are off. The job goes on."))
        self._leave()

    def _lead(self) -> None:
        heartbeat = self._heartbeat
        self._report.show_life()
        if heartbeat.world_size > ALWAYS_READ_UP_TO and not (heartbeat.own.idle or heartbeat.own.ending):
            return
        statuses = heartbeat.read(range(1, heartbeat.world_size))
        if self.diagnose is None or self.fatal:
            return
        for rank in {rank for status in statuses.values() for rank in status.dead_neighbours}:
            statuses[rank] = replace(statuses[rank], state="dead")
        self._tell_of_endings(statuses)
        found = self.diagnose(statuses)
        news = self._report.enter(found.findings, stopping=bool(found.fatal))
        lost = any(status.state == "dead" for status in statuses.values())
        if lost:
            self._report.end_as("failed")
        if news or found.fatal or (lost and not self.disbanded):
            self._report.record_stop(found.fatal)
            self._post(Notice(news, found.fatal, rank_lost=lost))
        for name in () if found.fatal else rounds_to_release(statuses, heartbeat.patience):
            self._channel.release(name, after(heartbeat.patience))

    def _tell_of_endings(self, statuses: Mapping[int, RankStatus]) -> None:
        if (notice := self._errors.notice(statuses, grace=2 * self._heartbeat.period)) and (error := notice.raised):
            if not error.is_exit:
                self._report.end_as("failed")
                self._report.note("exception", {"rank": error.rank, "type": error.type, "where": error.where})
            self._report.write(page=True)  # a launcher is about to kill this rank
            if notice.raised_alone:
                self._report.say(f"{error.describe()}\n{error.traceback}")
            self._post(replace(notice, raised=replace(error, traceback="")))
        reason = next((status.checks_off for status in statuses.values() if status.checks_off), "")
        if reason and not any(notice.checks_off for notice in self._heartbeat.notices):
            self._report.note_checks_off(reason)
            self._post(Notice(checks_off=True))

    def _post(self, notice: Notice) -> None:
        self._heartbeat.notices.append(notice)
        self._heartbeat.beat()
        self._hear(notice)

    def _follow(self) -> None:
        heartbeat = self._heartbeat
        statuses = heartbeat.read([0])
        leader = statuses[0]
        if self.diagnose is None:
            return  # until the ranks have met, that status may be an older run's
        for notice in leader.notices[self._heard :]:
            self._heard += 1
            self._report.enter(notice.findings)
            if notice.fatal:
                self._report.record_stop(notice.fatal)
            self._hear(notice)
        if self.fatal or leader.gone:
            self.disbanded = True
            self.explained.set()
            self.rank_zero_left.set()
            if not heartbeat.progress.round[0]:  # else the main thread has a verdict to fetch first
                self._leave()
        elif leader.silent >= heartbeat.patience or heartbeat.store_lost:
            self._stand_in(statuses, self.diagnose)
        elif heartbeat.own.idle >= heartbeat.patience and leader.process[0] != heartbeat.own.process[0]:
            self._look_for_dead_neighbours()

    def _look_for_dead_neighbours(self) -> None:
        """Rank 0 cannot see the processes of this machine."""
        heartbeat = self._heartbeat
        near = [rank for rank in (heartbeat.rank - 1, heartbeat.rank + 1) if 0 < rank < heartbeat.world_size]
        heartbeat.dead_neighbours = [rank for rank, status in heartbeat.read(near).items() if status.state == "dead"]

    def _stand_in(self, statuses: dict[int, RankStatus], diagnose: Diagnose) -> None:
        """Rank 0 does not answer. Survivors cannot talk, so they take turns to see who has to write."""
        heartbeat, report = self._heartbeat, self._report
        if heartbeat.store_lost:
            self.disbanded = True
            self.rank_zero_left.set()
            if statuses[0].process[0] != heartbeat.own.process[0]:
                # On another machine, the store's end is all there is to see.
                statuses[0] = replace(statuses[0], state="dead")
        found = diagnose(statuses)
        if found.fatal or not all(map(report.has, found.findings)):
            time.sleep(min(1, 0.15 * (heartbeat.rank - 1)))
            if statuses[0].state == "dead":
                report.end_as("failed")
            report.speaks = not report.is_on_disk(found.findings[0])
            report.enter(found.findings, stopping=bool(found.fatal))
            report.record_stop(found.fatal)
            report.speaks = False
            self._hear(replace(found, rank_lost=statuses[0].state == "dead"))

    def _hear(self, notice: Notice) -> None:
        if notice.raised:
            self.first_error = notice
        if notice.fatal:
            self.fatal = self._heartbeat.progress.fatal = notice.fatal
            self._exit_at = time.monotonic() + SECONDS_TO_RAISE + 2 * self._heartbeat.period
        self.disbanded |= bool(notice.raised or notice.rank_lost or notice.checks_off)
        if notice.raised or notice.rank_lost or notice.findings or notice.fatal:
            self.explained.set()

    def _leave(self) -> None:
        """The store may die with rank 0, which therefore stays until the others have let go of it."""
        heartbeat = self._heartbeat
        if heartbeat.gone:
            return
        heartbeat.gone = True
        heartbeat.beat(confirm_within=2)
        too_long = after(SECONDS_TO_LET_GO)
        while heartbeat.rank == 0 and self.diagnose and not too_long() and not heartbeat.store_lost:
            if all(status.gone or status.state for status in heartbeat.read(range(1, heartbeat.world_size)).values()):
                break
            time.sleep(heartbeat.period / 50)

    def _end_process(self) -> None:
        """Nothing else frees a thread that waits in a collective: no signal, no exception, no abort."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(Exception):
            for worker in multiprocessing.active_children():
                worker.kill()
            self._kill_other_ranks()
        os._exit(1)
