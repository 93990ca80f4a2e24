"""Starting the processes of a run, waiting for them under one deadline, and leaving none behind."""

import math
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

from lightning_ddp_guard.preflight.launch import child
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun, ScriptFailed
from lightning_ddp_guard.preflight.launch.laptop.shapes import MAX_RANKS
from lightning_ddp_guard.preflight.launch.options import ParityOptions, UserScript
from lightning_ddp_guard.preflight.launch.preload import preload
from lightning_ddp_guard.preflight.record.failure import Failure
from lightning_ddp_guard.preflight.record.records import NotComparable, ProcessRecord, ProcessSpec, RunSpec, Seat
from lightning_ddp_guard.preflight.record.rehearsals import Rehearsal, RehearsalSpec, Rehearsed

_SHOWN_LINES = 15
_SECONDS_TO_FOLLOW = 1.0
Result = ProcessRecord | Rehearsed | Failure


class Launcher:
    def __init__(self, script: UserScript, options: ParityOptions, folder: Path) -> None:
        self._script, self._options, self._folder = script, options, folder
        self._deadline = time.monotonic() + options.timeout
        self._runs, self.ranks = 0, options.ranks
        self.store = folder / "store"
        self.store.mkdir()
        # A fork has torch imported already. Only Linux forks it safely.
        forks = options.may_fork and sys.platform == "linux"
        self._context = multiprocessing.get_context("fork") if forks else multiprocessing.get_context("spawn")
        if forks:
            preload(script, folder)

    def run(self, run: RunSpec) -> list[ProcessRecord]:
        seats = self._seats(
            1 if run.recorded else self.ranks, not run.recorded or run.with_process_group, run.keep_precision
        )
        results = self._results(
            [ProcessSpec(**vars(seat), run=run) for seat in seats], lambda result: isinstance(result, Failure)
        )
        if self._grows(results):
            return self.run(run)
        for rank, result in results.items():
            if isinstance(result, Failure) and result.not_comparable:
                raise NotComparable(result.summary)
            if isinstance(result, Failure):
                raise ScriptFailed(_place(seats[rank]), result)
        return [result for _, result in sorted(results.items()) if isinstance(result, ProcessRecord)]

    def rehearse(self, rehearsal: Rehearsal, ranks: int | None = None) -> list[Rehearsed]:
        """By rank. Once one fails or hangs, those that have nothing to say are left out."""
        seats = self._seats(ranks or self.ranks, True, rehearsal.keep_precision)
        specs = [RehearsalSpec(**vars(seat), rehearsal=rehearsal) for seat in seats]
        results = self._results(
            specs, lambda r: not isinstance(r, Rehearsed) or r.hung or bool(r.failure), _SECONDS_TO_FOLLOW
        )
        if self._grows(results):
            return self.rehearse(rehearsal, ranks)
        return [
            Rehearsed(rank, result) if isinstance(result, Failure) else result
            for rank, result in sorted(results.items())
            if not isinstance(result, ProcessRecord)
        ]

    def _grows(self, results: dict[int, Result]) -> bool:
        """To the ranks that the script's mesh needs, where those are few and cost no GPU."""
        failures = (result.failure if isinstance(result, Rehearsed) else result for result in results.values())
        needed = max((failure.needs_ranks for failure in failures if isinstance(failure, Failure)), default=0)
        grows = self.ranks < needed <= MAX_RANKS and self._options.accelerator == "cpu"
        self.ranks = needed if grows else self.ranks
        return grows

    def _seats(self, size: int, has_group: bool, keep_precision: bool) -> list[Seat]:
        self._runs += 1
        (folder := self._folder / f"run{self._runs}").mkdir()
        accelerator, threads = self._options.accelerator, max(1, self._options.threads // size)
        return [
            Seat(accelerator, threads, rank, size, has_group, keep_precision, folder, self.store)
            for rank in range(size)
        ]

    def _results(
        self, seats: Sequence[Seat], is_final: Callable[[Result], bool], grace: float = 0
    ) -> dict[int, Result]:
        """In the order in which they came. After a final one, rank 0 is waited for `grace` seconds."""
        processes: list[BaseProcess] = []
        results: dict[int, Result] = {}
        over_at = math.inf
        try:
            for seat in seats:
                process: BaseProcess = self._context.Process(target=child.main, args=(self._script, seat, os.getpid()))
                process.start()
                processes.append(process)
            while len(results) < len(seats) and time.monotonic() < over_at:
                time.sleep(0.01)
                waiting = [seat for seat in seats if seat.rank not in results]
                results |= {seat.rank: found for seat in waiting if (found := _result(seat, processes[seat.rank]))}
                if any(map(is_final, results.values())):
                    over_at = min(over_at, time.monotonic() + grace * (0 not in results))
                elif len(results) < len(seats) and time.monotonic() > self._deadline:
                    stuck = [_stack_of(seat, processes[seat.rank]) for seat in seats if seat.rank not in results]
                    limit = f"timed out after {self._options.timeout:g} s. If it is only slow, raise the timeout."
                    raise CouldNotRun("\n".join([f"the script {limit}", *stuck]))
            return results
        finally:
            for process in processes:
                _kill_with_workers(process)
            shutil.rmtree(seats[0].folder / "files", ignore_errors=True)  # checkpoints are large


@contextmanager
def launching(script: UserScript, options: ParityOptions) -> Iterator[Launcher]:
    with tempfile.TemporaryDirectory(prefix="ddp-guard-", ignore_cleanup_errors=True) as folder:
        yield Launcher(script, options, Path(folder))


def _kill_with_workers(process: BaseProcess) -> None:
    if process.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()  # it may not lead a group yet
    process.join()


def _place(spec: Seat) -> str:
    return f"on rank {spec.rank}" if spec.world_size > 1 else "in one process"


def _result(spec: Seat, process: BaseProcess) -> Result | None:
    code = process.exitcode  # first, since it may report and exit in between
    if spec.file("result").exists():
        result: Result = pickle.loads(spec.file("result").read_bytes())
    elif code is not None:
        result = Failure(f"was killed by signal {-code}" if code < 0 else f"exited with status {code}")
    else:
        return None
    if isinstance(result, Rehearsed) and result.failure:
        result.failure = _with_details(result.failure, spec)
    return _with_details(result, spec) if isinstance(result, Failure) else result


def _with_details(failure: Failure, spec: Seat) -> Failure:
    return replace(failure, details=failure.details or _last_output(spec))


def _last_output(spec: Seat) -> str:
    try:
        with spec.file("log").open("rb") as log:
            log.seek(max(0, spec.file("log").stat().st_size - 4000))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:])
    except FileNotFoundError:
        return ""


def _stack_of(spec: Seat, process: BaseProcess) -> str:
    """The main thread's stack, which faulthandler writes even while the thread is stuck in C code."""
    stack = spec.file("stack")
    text = ""
    if process.pid and stack.exists():
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
        for _ in range(20):
            time.sleep(0.05)
            if text == (text := stack.read_text(errors="replace")) != "":
                break
    frames = [line for line in text.strip().split("\n\n")[-1].splitlines() if line.startswith("  File")]
    return "\n".join([f"{_place(spec)} it was at (innermost first):", *frames[:_SHOWN_LINES]])
