"""The thread that speaks for a rank whose main thread cannot. It reads no tensor and touches no device."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_ddp_guard.compat import loops
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.runtime.coordinator import Coordinator
from lightning_ddp_guard.runtime.heartbeat import Heartbeat
from lightning_ddp_guard.runtime.ledger import Ledger
from lightning_ddp_guard.runtime.line import GaveUp, StoreLost
from lightning_ddp_guard.runtime.pulse import Pulse

Triage = Callable[[dict[int, Pulse]], tuple[list[Finding], list[Finding]]]  # all findings, and the fatal ones

ALWAYS_READ_UP_TO = 64  # ranks; above that, rank 0 reads pulses only while it stands still itself
SECONDS_TO_RAISE = 2.5
SECONDS_TO_LET_GO = 15  # a rank answers within a beat, unless something holds its interpreter lock


class Watchdog:
    """Rank 0 reads every pulse and adds notices to its own, which is the one pulse that the others read."""

    def __init__(self, heartbeat: Heartbeat, ledger: Ledger, trainer: Any) -> None:
        self.heartbeat, self.ledger, self._trainer = heartbeat, ledger, trainer
        # The main thread sets these once the ranks have met.
        self.triage: Triage | None = None
        self.coordinator: Coordinator | None = None
        # The main thread reads these.
        self.fatal: list[Finding] = []
        self.first_error: dict[str, Any] | None = None
        self.muted: set[str] = set()
        self.broken_up = False  # a rank has left: hold no more rounds
        self.explained = threading.Event()  # the reason for that is known
        self._heard = 0
        self._exit_at: float | None = None
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ddp-guard-watchdog", daemon=True)
        heartbeat.beat()
        self._thread.start()

    def poke(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closing = True
        self.poke()
        self._thread.join(2 * SECONDS_TO_LET_GO)

    def _watch(self) -> None:
        try:
            while not self._closing:
                self._wake.wait(self.heartbeat.period)
                self._wake.clear()
                if not self._closing and not self.heartbeat.extras["gone"]:
                    self.heartbeat.extras["sigterm"] = loops.received_sigterm(self._trainer)
                    self.heartbeat.beat()
                    with suppress(GaveUp, StoreLost):
                        self._lead() if self.heartbeat.rank == 0 else self._follow()
                if self._exit_at is not None and time.monotonic() > self._exit_at and not self._closing:
                    self._end_process()
        except Exception as error:
            self.broken_up = True
            reason = f"{type(error).__name__} in the watchdog of rank {self.heartbeat.rank}"
            self.ledger.enter((), [(rule, "crashed", reason) for rule in ("collective-mismatch", "stalled-rank")])
            terminal.show(terminal.remark(f"the watchdog crashed ({error!r}); checks are off. The job goes on."))
        self._leave()

    def _lead(self) -> None:
        heartbeat, own = self.heartbeat, self.heartbeat.own
        if heartbeat.world_size > ALWAYS_READ_UP_TO and not (own["idle"] or own["ending"]):
            return
        pulses = heartbeat.read(range(1, heartbeat.world_size))
        if self.coordinator is None or self.triage is None or self.fatal:
            return
        if error := self.coordinator.first_error(pulses, grace=2 * heartbeat.period):
            if not error["exit"]:
                self.ledger.note("exception", {name: error[name] for name in ("rank", "type", "where")})
                self.ledger.write()
            if error["loud"]:
                self.ledger.say(f"{describe(error)}\n{error['traceback']}")
            self._post({"raised": error | {"traceback": ""}})
        findings, fatal = self.triage(pulses)
        news = self.ledger.enter(findings)
        lost = any(pulse.get("state") == "dead" for pulse in pulses.values())
        if news or fatal or (lost and not self.broken_up):
            self.ledger.record_stop(fatal)
            self._post({"findings": _dicts(news), "fatal": _dicts(fatal), "lost": lost})
        if not fatal:
            for point in self.coordinator.release_rounds(pulses, heartbeat.patience):
                self.ledger.say(f"ranks do not reach '{point}' together, so it is no longer audited.")
                self._post({"mute": point})

    def _post(self, notice: dict[str, Any]) -> None:
        self.heartbeat.extras["notices"].append(notice)
        self.heartbeat.beat()
        self._hear(notice)

    def _follow(self) -> None:
        pulses = self.heartbeat.read(range(1))
        leader = pulses[0]
        if self.triage is None:
            return  # until the ranks have met, that pulse may be an older run's
        for notice in leader.get("notices", [])[self._heard :]:
            self._heard += 1
            self.ledger.enter(map(Finding.from_dict, notice.get("findings", ())))
            if notice.get("fatal"):
                self.ledger.record_stop([Finding.from_dict(finding) for finding in notice["fatal"]])
            self._hear(notice)
        if self.fatal or leader.get("gone"):
            self.broken_up = True
            self.explained.set()
            if not self.heartbeat.position.round:  # else the main thread has a verdict to fetch first
                self._leave()
        elif leader.get("silent", 0) >= self.heartbeat.patience or self.heartbeat.store_lost:
            self._stand_in(pulses)

    def _stand_in(self, pulses: dict[int, Pulse]) -> None:
        """Rank 0 does not answer. Survivors cannot talk, so they take turns to see who has to write."""
        assert self.triage is not None
        if self.heartbeat.store_lost:
            self.broken_up = True
            if pulses[0].get("process", [""])[0] != pulses[self.heartbeat.rank]["process"][0]:
                pulses[0]["state"] = "dead"  # on another machine, the store's end is all there is to see
        findings, fatal = self.triage(pulses)
        known = {(f.rule, f.subject, f.severity) for f in self.ledger.report.findings}
        if any((f.rule, f.subject, f.severity) not in known for f in findings):
            time.sleep(min(1, 0.15 * (self.heartbeat.rank - 1)))
            self.ledger.speaks = not self.ledger.is_on_disk(findings[0])
            self.ledger.enter(findings)
            self.ledger.record_stop(fatal)
            self.ledger.speaks = False
            self._hear(
                {
                    "findings": _dicts(findings),
                    "fatal": _dicts(fatal),
                    "lost": pulses[0].get("state") == "dead",
                }
            )

    def _hear(self, notice: dict[str, Any]) -> None:
        if "mute" in notice:
            self.muted.add(notice["mute"])
        if "raised" in notice:
            self.first_error = notice["raised"]
        if notice.get("fatal"):
            self.fatal = [Finding.from_dict(finding) for finding in notice["fatal"]]
            self._exit_at = time.monotonic() + SECONDS_TO_RAISE + 2 * self.heartbeat.period
        if "raised" in notice or notice.get("lost"):
            self.broken_up = True
        if self.broken_up or notice.get("findings") or notice.get("fatal"):
            self.explained.set()

    def _leave(self) -> None:
        """The store may die with rank 0, which therefore stays until the others have let go of it."""
        heartbeat = self.heartbeat
        if heartbeat.extras["gone"]:
            return
        heartbeat.extras["gone"] = True
        heartbeat.beat()
        deadline = time.monotonic() + SECONDS_TO_LET_GO
        while heartbeat.rank == 0 and self.triage and time.monotonic() < deadline and not heartbeat.store_lost:
            pulses = heartbeat.read(range(1, heartbeat.world_size))
            if all(pulse.get("gone") or pulse.get("state") for pulse in pulses.values()):
                break
            time.sleep(heartbeat.period / 50)

    def _end_process(self) -> None:
        """Nothing else frees a thread that waits in a collective: no signal, no exception, no abort."""
        self.ledger.say(f"ending the job, since a rank that is stuck cannot raise. Report: {self.ledger.path}")
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(Exception):
            for worker in multiprocessing.active_children():
                worker.kill()
            loops.kill_launched_ranks(self._trainer)
        os._exit(1)


def describe(error: dict[str, Any]) -> str:
    return f"rank {error['rank']} raised {error['type']} at {error['where']}: {error['message']}"


def _dicts(findings: list[Finding]) -> list[dict[str, Any]]:
    return [finding.to_dict() for finding in findings]
