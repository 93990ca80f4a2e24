"""`ddp-guard run` around real launchers."""

import json
import sys
from pathlib import Path

import pytest
from support.ranks import free_port, run_command

TOOLS = Path(sys.executable).parent
JOB = Path(__file__).with_name("plain_job.py")
# It starts its tasks as srun does: with the caller's variables, and in the caller's folder.
SRUN = '#!/bin/sh\nSLURM_PROCID=1 "$@" &\nSLURM_PROCID=0 "$@"\nwait\n'


def torchrun():
    return [TOOLS / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def loud_in(folder):
    report = json.loads((folder / "ddp_guard/report.json").read_text())
    assert report["checks"]["diverged-weights"]["status"] == "passed" and (folder / "ddp_guard/report.html").exists()
    return [finding["rule"] for finding in report["findings"] if finding["severity"] != "info"]


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "fabric", "srun"])
def test_every_rank_is_reached(tmp_path, launcher):
    (srun := tmp_path / "srun").write_text(SRUN)
    srun.chmod(0o755)
    fabric = [TOOLS / "fabric", "run", "--accelerator=cpu", "--devices=2", "--strategy=ddp"]
    command = {
        "torchrun": [*torchrun(), JOB],
        "spawn": [sys.executable, JOB, "spawn"],
        "fabric": [*fabric, "--main-address=127.0.0.1", f"--main-port={free_port()}", JOB, "fabric"],
        "srun": [srun, sys.executable, JOB],
    }[launcher]
    done = run_command([TOOLS / "ddp-guard", "run", "--fail-on", "never", "--", *command], tmp_path)
    assert done.returncode == 0 and "no rank was watched" not in done.stdout, done.stdout
    assert loud_in(tmp_path) == ["repeated-epoch-order"] and done.stdout.count("error[repeated-epoch-order]") == 1
    assert {path.name for path in tmp_path.iterdir()} == {"srun", "ddp_guard"}


def test_a_stop_is_the_commands_failure(tmp_path):
    done = run_command([TOOLS / "ddp-guard", "run", "--", *torchrun(), JOB], tmp_path)
    assert done.returncode == 1 and "DDPGuardError: [repeated-epoch-order] stops the job" in done.stdout, done.stdout


@pytest.mark.parametrize("ending", ["raises", "exits"])
def test_the_report_is_complete_when_a_script_fails(tmp_path, ending):
    done = run_command([*torchrun(), JOB, "watches", ending], tmp_path)
    assert done.returncode == 1 and loud_in(tmp_path) == ["repeated-epoch-order"], done.stdout
    assert ("rank 1 raised KeyError" in done.stdout) == (ending == "raises")


def test_watch_in_the_parent_reaches_spawned_ranks(tmp_path):
    done = run_command([sys.executable, JOB, "watches", "spawn"], tmp_path)
    assert done.returncode == 0 and loud_in(tmp_path) == ["repeated-epoch-order"], done.stdout


def test_a_trainer_script_gets_the_trainers_driver(tmp_path):
    job = JOB.with_name("job.py")
    done = run_command([TOOLS / "ddp-guard", "run", "--", sys.executable, job, "ddp", "faulty", 1], tmp_path)
    assert done.returncode == 0 and done.stdout.count("warning[unsynced-metric]") == 1, done.stdout
    assert "no rank was watched" not in done.stdout and done.stdout.count("ddp-guard: 2 ranks") == 1


@pytest.mark.parametrize(("layers", "code", "found"), [("0,2", 0, []), ("0", 1, ["unsynced-gradients"])])
def test_a_plain_fsdp2_loop(tmp_path, layers, code, found):
    job = JOB.with_name("sharded_job.py")
    done = run_command([TOOLS / "ddp-guard", "run", "--", *torchrun(), job, layers], tmp_path)
    report = json.loads((tmp_path / "ddp_guard/report.json").read_text())
    causes = [f["rule"] for f in report["findings"] if f["severity"] != "info" and not f["caused_by"]]
    assert (done.returncode, causes, report["checks"]["duplicated-data"]["status"]) == (code, found, "passed")
