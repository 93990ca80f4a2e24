"""A wheel and a git URL, each installed in a new environment outside the checkout."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.ranks import run_command

ROOT = Path(__file__).parents[2]


def succeed(command, cwd):
    done = run_command(command, cwd, {"RES_OPTIONS": ""}, deadline=1800)  # pip needs the name server
    assert done.returncode == 0, done.stdout
    return done.stdout


def wheel(folder):
    """Built from a source archive, as for a release, so that no stale build folder can fill a gap."""
    succeed([sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT], folder)
    (built,) = (folder / "dist").glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"  # what is committed


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_catches_a_fault_and_checks_an_example(tmp_path, source):
    succeed([sys.executable, "-m", "venv", "env"], tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/ddp-guard"
    torch = f"torch=={version('torch').partition('+')[0]}"
    succeed([python, "-m", "pip", "install", "--quiet", torch, "scikit-learn", source(tmp_path)], tmp_path)
    (package,) = tmp_path.glob("env/lib/*/site-packages/lightning_ddp_guard")
    assert (package / "py.typed").is_file()
    shutil.copy(ROOT / "tests/launchers/job.py", tmp_path)

    variables = {"DDP_GUARD": "1", "DDP_GUARD_FAIL_ON": "warning"}
    caught = run_command([python, "job.py", "ddp", "faulty", 1], tmp_path, variables)
    assert caught.returncode != 0 and "warning[unsynced-metric] mean" in caught.stdout, caught.stdout
    assert "unsynced-metric" in (tmp_path / "ddp_guard/report.html").read_text()

    succeed([command, "parity", "--json", "parity.json", "job.py", "ddp", "healthy", 1], tmp_path)
    assert json.loads((tmp_path / "parity.json").read_text())["parity"]["verdict"] == "match"

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    checked = run_command([command, "check", "examples/simclr_on_gpus.py"], tmp_path)
    assert checked.returncode == 1 and "error[repeated-epoch-order]" in checked.stdout, checked.stdout
    assert "Wrong:" in succeed([command, "explain", "gradient-scale"], tmp_path)
    shutil.rmtree(tmp_path / "env")
