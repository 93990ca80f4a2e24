"""Starting the processes of a run, waiting for them under one deadline, and leaving none behind."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_ddp_guard.compat import parity as compat
from lightning_ddp_guard.parity import child
from lightning_ddp_guard.parity.records import (
    CouldNotRun,
    Failure,
    Job,
    NotComparable,
    Plan,
    Seat,
    Settings,
    Trace,
)

_SHOWN_LINES = 15


class ScriptFailed(CouldNotRun):
    def __init__(self, place: str, failure: Failure) -> None:
        super().__init__(f"{place} the script {failure.summary}.\n{failure.details}".rstrip())
        self.failure = failure


class Launcher:
    def __init__(self, job: Job, settings: Settings, folder: Path) -> None:
        self._job, self._settings, self._folder = job, settings, folder
        self._deadline = time.monotonic() + settings.timeout
        self._runs = 0
        self.store = folder / "store"
        self.store.mkdir()
        # A fork has torch imported already. Only Linux forks it safely.
        forks = settings.may_fork and sys.platform == "linux"
        self._context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        if forks:
            compat.import_what_optimizers_import()

    def run(self, plan: Plan) -> list[Trace]:
        self._runs += 1
        folder = self._folder / f"run{self._runs}"
        folder.mkdir()
        size = 1 if plan.recorded else self._settings.ranks
        seats = [Seat(self._settings, plan, rank, size, folder, self.store) for rank in range(size)]
        processes = []
        try:
            for seat in seats:
                process = self._context.Process(target=child.main, args=(self._job, seat, os.getpid()))
                process.start()
                processes.append(process)
            return self._wait(seats, processes)
        finally:
            for process in processes:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()  # it may not lead a group yet
                process.join()

    def _wait(self, seats: list[Seat], processes: list[Any]) -> list[Trace]:
        traces: dict[int, Trace] = {}
        while waiting := [seat for seat in seats if seat.rank not in traces]:
            for seat in waiting:
                if isinstance(result := _result(seat, processes[seat.rank]), Trace):
                    traces[seat.rank] = result
                elif result and result.not_comparable:
                    raise NotComparable(result.summary)
                elif result:
                    details = result.details or _last_output(seat)
                    raise ScriptFailed(_place(seat), Failure(result.summary, details))
            if len(traces) < len(seats) and time.monotonic() > self._deadline:
                stuck = [_whereabouts(seat, processes[seat.rank]) for seat in seats if seat.rank not in traces]
                limit = f"timed out after {self._settings.timeout:g} s. If it is only slow, raise the timeout."
                raise CouldNotRun("\n".join([f"the script {limit}", *stuck]))
            time.sleep(0.01)
        return [traces[seat.rank] for seat in seats]


def _place(seat: Seat) -> str:
    return f"on rank {seat.rank}" if seat.world_size > 1 else "in one process"


def _result(seat: Seat, process: Any) -> Trace | Failure | None:
    if seat.file("result").exists():
        return pickle.loads(seat.file("result").read_bytes())
    if (code := process.exitcode) is not None:
        return Failure(f"was killed by signal {-code}" if code < 0 else f"exited with status {code}")
    return None


def _last_output(seat: Seat) -> str:
    try:
        with seat.file("log").open("rb") as log:
            log.seek(max(0, seat.file("log").stat().st_size - 4000))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:])
    except FileNotFoundError:
        return ""


def _whereabouts(seat: Seat, process: Any) -> str:
    """The main thread's stack, which faulthandler writes even while the thread is stuck in C code."""
    stack = seat.file("stack")
    text = ""
    if stack.exists():
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
        for _ in range(20):
            time.sleep(0.05)
            if text == (text := stack.read_text(errors="replace")) != "":
                break
    frames = [line for line in text.strip().split("\n\n")[-1].splitlines() if line.startswith("  File")]
    return "\n".join([f"{_place(seat)} it was at (innermost first):", *frames[:_SHOWN_LINES]])
