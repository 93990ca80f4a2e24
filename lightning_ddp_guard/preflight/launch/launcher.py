"""Starting the processes of a run, waiting for them under one deadline, and leaving none behind."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

from lightning_ddp_guard.preflight.launch import child
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun, Failure, ScriptFailed
from lightning_ddp_guard.preflight.launch.options import ParityOptions, UserScript
from lightning_ddp_guard.preflight.record import torch_internals
from lightning_ddp_guard.preflight.record.records import NotComparable, ProcessRecord, ProcessSpec, RunSpec

_SHOWN_LINES = 15


class Launcher:
    def __init__(self, script: UserScript, options: ParityOptions, folder: Path) -> None:
        self._script, self._options, self._folder = script, options, folder
        self._deadline = time.monotonic() + options.timeout
        self._runs = 0
        self.store = folder / "store"
        self.store.mkdir()
        # A fork has torch imported already. Only Linux forks it safely.
        forks = options.may_fork and sys.platform == "linux"
        self._context = multiprocessing.get_context("fork") if forks else multiprocessing.get_context("spawn")
        if forks:
            torch_internals.import_what_optimizers_import()

    def run(self, run: RunSpec) -> list[ProcessRecord]:
        self._runs += 1
        folder = self._folder / f"run{self._runs}"
        folder.mkdir()
        size = 1 if run.recorded else self._options.ranks
        accelerator, threads = self._options.accelerator, max(1, self._options.threads // size)
        specs = [ProcessSpec(run, accelerator, threads, rank, size, folder, self.store) for rank in range(size)]
        processes: list[BaseProcess] = []
        try:
            for spec in specs:
                process: BaseProcess = self._context.Process(target=child.main, args=(self._script, spec, os.getpid()))
                process.start()
                processes.append(process)
            return self._wait(specs, processes)
        finally:
            for process in processes:
                _kill_with_workers(process)

    def _wait(self, specs: list[ProcessSpec], processes: list[BaseProcess]) -> list[ProcessRecord]:
        records: dict[int, ProcessRecord] = {}
        while waiting := [spec for spec in specs if spec.rank not in records]:
            for spec in waiting:
                if isinstance(result := _result(spec, processes[spec.rank]), ProcessRecord):
                    records[spec.rank] = result
                elif result and result.not_comparable:
                    raise NotComparable(result.summary)
                elif result:
                    details = result.details or _last_output(spec)
                    raise ScriptFailed(_place(spec), replace(result, details=details))
            if len(records) < len(specs) and time.monotonic() > self._deadline:
                stuck = [_stack_of(spec, processes[spec.rank]) for spec in specs if spec.rank not in records]
                limit = f"timed out after {self._options.timeout:g} s. If it is only slow, raise the timeout."
                raise CouldNotRun("\n".join([f"the script {limit}", *stuck]))
            time.sleep(0.01)
        return [records[spec.rank] for spec in specs]


def _kill_with_workers(process: BaseProcess) -> None:
    if process.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()  # it may not lead a group yet
    process.join()


def _place(spec: ProcessSpec) -> str:
    return f"on rank {spec.rank}" if spec.world_size > 1 else "in one process"


def _result(spec: ProcessSpec, process: BaseProcess) -> ProcessRecord | Failure | None:
    if spec.file("result").exists():
        return pickle.loads(spec.file("result").read_bytes())
    if (code := process.exitcode) is not None:
        return Failure(f"was killed by signal {-code}" if code < 0 else f"exited with status {code}")
    return None


def _last_output(spec: ProcessSpec) -> str:
    try:
        with spec.file("log").open("rb") as log:
            log.seek(max(0, spec.file("log").stat().st_size - 4000))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:])
    except FileNotFoundError:
        return ""


def _stack_of(spec: ProcessSpec, process: BaseProcess) -> str:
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
