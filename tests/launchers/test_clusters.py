"""Launches as on a cluster, with every node on loopback."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launchers.job import Model, trainer_for
from support.ranks import free_port, rank, run_command

JOB = Path(__file__).with_name("job.py")


def test_two_torchrun_nodes_with_no_shared_folder(tmp_path):
    meeting = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    def node(number):
        (folder := tmp_path / f"node{number}").mkdir()
        torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={number}"]
        variables = {"DDP_GUARD": "1", "TMPDIR": str(folder)}
        return run_command([*torchrun, JOB, "ddp", "faulty", 2], folder, variables, deadline=300)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(node, range(2))
    for done, words in ((first, "DDPGuardError"), (second, "stopped, as rank 0 reports")):
        assert done.returncode == 1 and f"{words}: [diverged-optimizer]" in done.stdout, done.stdout
    assert (first.stdout + second.stdout).count("error[diverged-optimizer]") == 1
    (path,) = tmp_path.rglob("report.json")
    assert path == tmp_path / "node0/ddp_guard/report.json"
    report = json.loads(path.read_text())
    assert report["world_size"] == 4
    assert [list(f["ranks"]) for f in report["findings"] if f["rule"] == "diverged-optimizer"] == [["0-1", "2-3"]]


def test_a_torchrun_restart_is_not_misled_by_the_failed_attempt(tmp_path):
    meeting = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, JOB.with_name("restarted_job.py")]
    done = run_command(command, tmp_path, {"DDP_GUARD": "1"}, deadline=300)
    assert done.returncode == 0 and done.stdout.count("ddp-guard: 2 ranks") == 2, done.stdout
    report = json.loads((tmp_path / "ddp_guard/report.json").read_text())
    assert {finding["severity"] for finding in report["findings"]} <= {"info"}
    assert report["checks"]["diverged-weights"]["status"] == report["checks"]["stalled-rank"]["status"] == "passed"


def under_srun(tasks, nodes, faulty):
    """With the variables that srun sets, and none of torch's."""
    for name in ("LOCAL_RANK", "WORLD_SIZE", "NODE_RANK"):
        del os.environ[name]
    node, local = divmod(rank(), tasks // nodes)
    slurm = {"NTASKS": tasks, "NNODES": nodes, "NTASKS_PER_NODE": tasks // nodes, "JOB_NAME": "train"}
    slurm |= {"PROCID": rank(), "NODEID": node, "LOCALID": local, "JOB_ID": 1, "NODELIST": "127.0.0.1"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    trainer = trainer_for("ddp_guard", num_nodes=nodes)
    trainer.fit(Model(faulty))
    return type(trainer.strategy.cluster_environment).__name__


def test_a_healthy_slurm_job_is_quiet(launch):
    outcome = launch(lambda: under_srun(4, nodes=2, faulty=False), ranks=4).quiet()
    assert outcome.results == ["SLURMEnvironment"] * 4
    assert outcome.status("wrong-world-size") == outcome.status("diverged-weights") == "passed"


def test_a_faulty_slurm_job_stops_on_every_node(launch):
    outcome = launch(lambda: under_srun(4, nodes=2, faulty=True), ranks=4).stopped()
    assert list(outcome.finding("diverged-optimizer")["ranks"]) == ["0-1", "2-3"]
