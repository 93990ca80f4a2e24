"""Real ranks for tests: forks of the test process that meet over gloo on loopback, under a deadline."""

import gc
import json
import linecache
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch.distributed as dist

LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    # torch asks the name server about each store connection, and a lost answer holds a rank for 5 s.
    "RES_OPTIONS": "attempts:0",
}
_NO_NAME_SERVER = re.compile(r".*\[c10d\] The hostname of the client socket cannot be retrieved.*\n")
_ports_given = 0


def free_port():
    """A port below the ephemeral range, from a block of this test worker's own, so that none is raced for."""
    global _ports_given
    block = 10_000 + os.getpid() % 200 * 100
    for _ in range(100):
        _ports_given += 1
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", block + _ports_given % 100))
            return probe.getsockname()[1]
    raise RuntimeError("no free port")


def rank():
    return int(os.environ["TEST_RANK"])


def world():
    return int(os.environ["TEST_RANKS"])  # Lightning deletes WORLD_SIZE at teardown


def join_group():
    """For tests that need a process group and no Trainer."""
    dist.init_process_group("gloo", rank=rank(), world_size=world())


def source_at(finding):
    """The code at the location of a `Finding`, or of one from a report."""
    file, _, number = (finding["location"] if isinstance(finding, dict) else finding.location).rpartition(":")
    return linecache.getline(file, int(number)).strip()


@dataclass
class Outcome:
    folder: Path
    results: list  # what the function returned on each rank
    errors: list  # the name of what it raised on each rank, or None
    exit_codes: list
    logs: list
    report: dict | None

    def findings(self, rule=None, least="info"):
        wanted = ["info", "warning", "error"]
        wanted = wanted[wanted.index(least) :]
        return [f for f in self.report["findings"] if f["severity"] in wanted and rule in (None, f["rule"])]

    def finding(self, rule):
        found = self.findings(rule)
        assert found, f"no {rule}, but {self.report['findings']}\n{self.logs[0]}"
        return found[0]

    def status(self, rule):
        return self.report["checks"][rule]["status"]

    def finished(self):
        assert not any(self.errors) and not any(self.exit_codes), "\n".join(self.logs)
        return self

    def quiet(self):
        assert self.findings(least="warning") == [], self.logs[0]
        return self.finished()

    def stopped(self):
        assert set(self.errors) == {"DDPGuardError"}, "\n".join(self.logs)
        return self


class Launcher:
    def __init__(self, root):
        self.root, self.runs = root, 0

    def __call__(self, job, ranks=2, env=None, deadline=60, crashes=False, frozen=()):
        """Each rank runs `job()` in the run's own folder. Ranks in `frozen` are not waited for."""
        self.runs += 1
        folder = self.root / f"run{self.runs}"
        folder.mkdir()
        shared = {
            "MASTER_PORT": str(free_port()),
            "TEST_SECOND_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
            "NODE_RANK": "0",
            "TEST_RANKS": str(ranks),
            "DDP_GUARD_REPORT_DIR": str(folder / "report"),
        } | (env or {})
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=_run_rank, args=(job, folder, r, shared)) for r in range(ranks)]
        for process in processes:
            process.start()
        awaited = [process for r, process in enumerate(processes) if r not in frozen]
        end = time.monotonic() + deadline
        # Polling, because join() also waits for loader workers that inherited the rank's pipe.
        while (hung := any(process.is_alive() for process in awaited)) and time.monotonic() < end:
            time.sleep(0.01)
        for process in processes:
            _kill_group(process.pid)
            process.join()
        outcome = _collect(folder, [process.exitcode for process in processes])
        if hung:
            pytest.fail(f"still running after {deadline} s:\n" + "\n".join(outcome.logs))
        if outcome.report and not crashes:
            crashed = {r: c for r, c in outcome.report["checks"].items() if c["status"] == "crashed"}
            assert not crashed, outcome.logs[0]
        return outcome


def _run_rank(job, folder, index, env):
    gc.freeze()  # a full collection would copy every page of the test process
    os.setsid()
    os.chdir(folder)
    os.environ.update(env | {"LOCAL_RANK": str(index), "TEST_RANK": str(index)})
    log = os.open(f"rank{index}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("ignore")
    result = error = None
    try:
        result = job()
    except BaseException as raised:
        traceback.print_exc()
        error = type(raised).__name__
    (folder / f"rank{index}.pickle").write_bytes(pickle.dumps((result, error)))
    os._exit(0)


def _collect(folder, exit_codes):
    files = [folder / f"rank{r}.pickle" for r in range(len(exit_codes))]
    results, errors = zip(*(pickle.loads(f.read_bytes()) if f.exists() else (None, None) for f in files))
    logs = [_NO_NAME_SERVER.sub("", file.with_suffix(".log").read_text()) for file in files]
    report = folder / "report" / "report.json"
    stored = json.loads(report.read_text()) if report.is_file() else None
    return Outcome(folder, list(results), list(errors), exit_codes, logs, stored)


def _kill_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def run_command(command, cwd, env=None, deadline=180):
    """Run a real command in a session of its own, which is ended afterwards. Output is in `.stdout`."""
    environment = os.environ | {"MASTER_PORT": str(free_port())} | (env or {})
    with subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=deadline)
        except subprocess.TimeoutExpired:
            _kill_group(process.pid)
            pytest.fail(f"{command} still ran after {deadline} s:\n{process.communicate()[0]}")
        _kill_group(process.pid)
    return subprocess.CompletedProcess(command, process.returncode, _NO_NAME_SERVER.sub("", output))
