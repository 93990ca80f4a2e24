"""The command and the assertion: their input, what they leave behind, and how they fail."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
from parity.kit import Model, classify, contrast, fit

from lightning_ddp_guard import assert_parity
from lightning_ddp_guard.cli import main

CLI_SCRIPT = """
import torch, NAMESPACE as pl, lightning_ddp_guard
from NAMESPACE.cli import LightningCLI

class Model(pl.LightningModule):
    def __init__(self, label: str):
        super().__init__()
        assert label == "a b; $(c) *", label
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        self.logger.experiment.add_text("label", "text")
        return self.layer(batch).square().mean()

    def configure_callbacks(self):
        return pl.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(64, 3), 4)

try:
    LightningCLI(Model, Data, trainer_defaults={"accelerator": "gpu", "devices": 8, "profiler": "simple"})
finally:
    open("after_fit", "w").close()
"""
CONFIG = "trainer: {strategy: ddp_guard, logger: {class_path: CSVLogger, init_args: {save_dir: logs}}}"

HANGING_SCRIPT = """
import os, subprocess, sys, time
os.chdir(os.environ["TORCH_HOME"])
helper = subprocess.Popen(["sleep", "600"])
with open(f"draft{os.environ['RANK']}", "w") as file:
    print(os.getpid(), helper.pid, file=file)
os.rename(file.name, f"{os.environ['RANK']}.pids")
def wait_for_ever():
    time.sleep(600)
wait_for_ever()
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def hanging(in_empty_folder, tmp_path_factory, monkeypatch):
    """Its ranks leave their process ids in a download cache, where writes are real."""
    monkeypatch.setenv("TORCH_HOME", str(cache := tmp_path_factory.mktemp("cache")))
    Path("train.py").write_text(HANGING_SCRIPT)
    return cache


def hanging_processes_are_gone(cache):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(pid) for file in cache.glob("*.pids") for pid in file.read_text().split()]
    return len(pids) == 4 and wait_until(lambda: not any(map(runs, pids)))


@pytest.mark.parametrize(
    ("namespace", "target"), [("lightning.pytorch", ["-m", "train"]), ("pytorch_lightning", ["train.py"])]
)
def test_a_lightning_cli_script_runs_unchanged_and_leaves_nothing(namespace, target, capsys):
    Path("train.py").write_text(CLI_SCRIPT.replace("NAMESPACE", namespace))
    Path("config.yaml").write_text(CONFIG)
    arguments = ["fit", "--config", "config.yaml", "--model.label", "a b; $(c) *"]
    status = main(["parity", "--timeout", "60", "--steps", "2", "--json", "out.json", *target, *arguments])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    assert "recording on 2 CPU ranks" in printed.err and "match" in printed.out
    assert sorted(os.listdir()) == ["config.yaml", "out.json", "train.py"]
    report = json.loads(Path("out.json").read_text())
    assert (report["parity"]["verdict"], report["parity"]["steps"], report["findings"]) == ("match", 2, [])
    assert report["checks"]["gradient-scale"]["status"] == "passed"
    assert report["checks"]["metric-parity"]["status"] == "skipped"


def test_inconclusive_is_exit_3_with_the_reason_in_the_report():
    Path("train.py").write_text(
        "from parity.kit import *\nimport numpy as np\n"
        "fit(Model(lambda m, b: classify(m, (torch.tensor(np.random.rand(*b[0].shape)).float(), b[1]))))"
    )
    assert main(["parity", "--timeout", "60", "--json", "out.json", "train.py"]) == 3
    assert "random numbers" in json.loads(Path("out.json").read_text())["parity"]["reason"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["absent.py"], "'absent.py' does not exist"),
        (["."], "is a folder"),
        (["-m", "absent_module"], "No module named absent_module"),
        (["--ranks", "1", "train.py"], "ranks must be a whole number, 2 or more"),
        (["--steps", "0", "train.py"], "steps must be"),
        (["--timeout", "nan", "train.py"], "timeout must be"),
        (["--json", ".", "train.py"], "--json needs a file"),
        (["--ranks", "999", "--accelerator", "gpu", "train.py"], "need 999 GPUs"),
        (["train.py", "--ranks", "1", "-m", "--a"], "without calling Trainer.fit"),
    ],
)
def test_bad_input_is_exit_2_with_its_cause(arguments, cause, capsys):
    Path("train.py").write_text("import sys; assert sys.argv[1:] == ['--ranks', '1', '-m', '--a']")
    assert main(["parity", *arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "raise KeyError('\\x1b[2J[bold]')",
            ["on rank 1", 'train.py", line 4', "KeyError", "\\x1b[2J[bold]"],
        ),
        ("print('last words'); sys.exit(7)", ["on rank 1", "exited with status 7", "last words"]),
        ("os.kill(os.getpid(), 9)", ["on rank 1", "killed by signal 9"]),
    ],
)
def test_a_script_that_fails_on_one_rank_is_shown(line, expected, capsys):
    Path("train.py").write_text(f"import os, sys, time\nif os.environ['RANK'] == '0':\n    time.sleep(600)\n{line}")
    assert main(["parity", "--timeout", "60", "--json", "out.json", "train.py"]) == 2
    printed = capsys.readouterr().err
    assert all(text in printed for text in expected) and "\x1b" not in printed, printed
    assert os.listdir() == ["train.py"]


def test_a_hang_is_ended_and_located(hanging, capsys):
    assert main(["parity", "--timeout", "3", "train.py"]) == 2
    printed = capsys.readouterr().err
    assert "timed out after 3 s" in printed and printed.count("in wait_for_ever") == 2
    assert hanging_processes_are_gone(hanging)


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 2), (signal.SIGKILL, -9)])
def test_no_rank_outlives_the_command(ending, status, hanging, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    command = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(main(["parity", "--timeout", "60", "train.py"]))
    )
    command.start()
    started = wait_until(lambda: len(list(hanging.glob("*.pids"))) == 2)
    os.kill(command.pid, ending)
    assert started and wait_until(lambda: command.exitcode == status)
    assert hanging_processes_are_gone(hanging)
    assert bool(list(Path().glob("ddp-guard-*"))) == (ending == signal.SIGKILL)


def test_the_assertion_gives_the_cause_and_changes_nothing_in_its_caller():
    fit_before, environment = pl.Trainer.fit, dict(os.environ)
    with pytest.raises(AssertionError, match=r"(?s)batch-coupled-loss.*fix: .*mismatch"):
        assert_parity(lambda: fit(Model(contrast(lambda _, x: x))), steps=1, timeout=60)
    assert pl.Trainer.fit is fit_before and dict(os.environ) == environment


def test_the_assertion_fails_where_it_cannot_compare():
    with pytest.raises(AssertionError, match="Every gradient is zero"):
        assert_parity(lambda: fit(Model(lambda m, b: classify(m, b) * 0)), timeout=60)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((Path("absent.py"),), RuntimeError, "does not exist"),
        (("-m", "absent_module"), RuntimeError, "No module named"),
        ((lambda: fit(Model(), max_epochs=0),), RuntimeError, "no optimizer step"),
        ((Model(),), TypeError, "not the model"),
        ((None,), TypeError, "not NoneType"),
        (("train.py", 3), TypeError, "only strings and paths"),
    ],
)
def test_the_assertion_refuses_bad_input(arguments, error, cause):
    with pytest.raises(error, match=cause):
        assert_parity(*arguments, timeout=60)
