"""Which run a report belongs to, and how far that has come."""

import os
import socket
import sys
import uuid
from datetime import datetime, timezone
from typing import Literal

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.report.document import Report

Status = Literal["running", "finished", "stopped", "failed"]
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_UNITS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def new_report(world_size: int) -> Report:
    return Report(world_size, sections=new_sections(world_size))


def new_sections(world_size: int, script: str = "") -> dict[str, object]:
    """The script's arguments are left out, since they may hold secrets."""
    run = {"id": uuid.uuid4().hex[:12], "script": os.path.basename(script or "".join(sys.argv[:1])), "stages": []}
    if job := next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None):
        run["scheduler_job"] = job
    hosts = {ranks.label(range(world_size)): socket.gethostname()}
    return {"status": "running", "started": (started := now()), "updated": started, "hosts": hosts, "run": run}


def id_of(report: Report) -> str:
    return str(report.sections.get("run", {}).get("id", ""))


def status_of(report: Report) -> str:
    """A killed job cannot say so, and the time of its last sign of life must."""
    if (status := report.sections.get("status")) != "running":
        return "stopped by the guard" if status == "stopped" else status or "status not recorded"
    try:
        age = (datetime.now(timezone.utc) - datetime.fromisoformat(report.sections["updated"])).total_seconds()
    except (KeyError, TypeError, ValueError):
        return "running, or killed"
    unit, seconds = next((entry for entry in _UNITS.items() if age >= 2 * entry[1]), ("second", 1))
    return f"running, or killed: last alive {plural(max(0, age) // seconds, unit)} ago"


def identity_of(report: Report) -> str:
    """Empty for a report that tells nothing of it."""
    run, started, hosts = (report.sections.get(name) for name in ("run", "started", "hosts"))
    named = {"run": "id", "of": "script", "logged as": "logger", "job": "scheduler_job"}
    parts = [f"{words} {run[key]}" for words, key in named.items() if run and run.get(key)]
    parts += [f"on {first_few(list(hosts.values()))}"] if hosts else []
    parts += [f"started {started[:19].replace('T', ' ')} UTC"] if started else []
    return ", ".join(parts).replace(", of ", " of ", 1)
