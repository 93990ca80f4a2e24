"""`ddp-guard run` stands between a command and its caller as if it were not there."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

RUN = [str(Path(sys.executable).with_name("ddp-guard")), "run"]


def run(*arguments, **settings):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=60, **settings)


def test_input_output_and_the_exit_code_pass_and_an_idle_guard_says_so(tmp_path):
    done = run("--", "sh", "-c", "cat; echo trouble >&2; exit 7", input="--ignore é\n", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "--ignore é\n") and done.stderr.startswith("trouble\n")
    assert "no rank was watched" in done.stderr and list(tmp_path.iterdir()) == []


def test_other_pythons_keep_their_sitecustomize_and_import_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'\n")
    code = "import sitecustomize, sys; print(sitecustomize.MARK, [m for m in (*sys.modules, *sys.path) if 'run/site' in"
    code += " m or m in ('torch', 'lightning_ddp_guard')])"
    assert run("--", sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stdout == "own []\n"


@pytest.mark.parametrize(("trap", "code"), [("trap 'exit 9' TERM;", 9), ("", -signal.SIGTERM)])
def test_signals_reach_the_command_and_its_death_is_passed_on(trap, code):
    script = f"{trap} echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*RUN, "--", "sh", "-c", script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(30) == code


def test_options_reach_the_ranks_however_they_are_spelt(tmp_path):
    flags = ["--fail_on=Never", "--ignore", "stalled_rank", "--ignore", "split-leak", "--report-dir", "out"]
    done = run(
        *flags, "--", "sh", "-c", "echo $DDP_GUARD_FAIL_ON $DDP_GUARD_IGNORE $DDP_GUARD_REPORT_DIR", cwd=tmp_path
    )
    assert done.stdout == f"Never stalled_rank,split-leak {tmp_path}/out\n"


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "give the command to watch"),
        (["--fail-on", "warn", "--", "true"], 2, "warning"),
        (["--reference-lr", "0.1", "--", "true"], 2, "reference_batch_size is missing"),
        (["--", "train.py"], 127, "write: -- python train.py"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, code, words):
    done = run(*arguments)
    assert done.returncode == code and words in done.stderr and "Traceback" not in done.stderr
