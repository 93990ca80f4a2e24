"""A check leaves the user's files and dashboards as they were."""

import glob
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from parity.kit import Model, fit
from preflight.scripts import checked, runs_clean, start, train


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A project with checkpoints, and a temporary folder. Returns what reads all of both."""
    for folder in ("project/checkpoints", "temporary"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("checkpoints/last.ckpt", "checkpoints/old.ckpt", "log.txt"):
        (tmp_path / "project" / name).write_text("precious")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    return lambda: {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_a_script_reads_back_what_it_writes_and_nothing_changes(tree):
    def write_and_read():
        torch.save(torch.ones(1), "checkpoints/last.ckpt")
        assert torch.load("checkpoints/last.ckpt") == 1
        with open("log.txt", "a") as log:
            log.write(" and more")
        assert Path("log.txt").read_text() == "precious and more"
        os.makedirs("runs/1")
        np.save("runs/1/scores.npy", np.ones(2))
        shutil.copy("runs/1/scores.npy", "../beside.npy")
        os.replace("checkpoints/old.ckpt", "checkpoints/older.ckpt")
        assert sorted(glob.glob("checkpoints/*")) == ["checkpoints/last.ckpt", "checkpoints/older.ckpt"]
        shutil.rmtree("checkpoints")
        assert sorted(os.listdir()) == ["log.txt", "runs"] and np.load("../beside.npy").sum() == 2
        tempfile.mkdtemp()

    def job():
        start()
        if dist.get_rank() == 0:
            write_and_read()
        train()

    before = tree()
    assert checked(job).exit_code() == 0
    assert tree() == before


def test_a_trainers_checkpoints_and_logs_go_elsewhere(tree):
    before = tree()
    answers = checked(
        lambda: fit(Model(), callbacks=[ModelCheckpoint("checkpoints", save_last=True)], logger=CSVLogger("logs"))
    )
    assert (answers.exit_code(), answers.resume.line) == (0, "continues as the unbroken run does")
    assert tree() == before


def test_trackers_are_off(tmp_path, monkeypatch):
    (tmp_path / "mlflow.py").write_text("raise ConnectionError('it went online')")
    (tmp_path / "wandb.py").write_text("def init(mode=None):\n    return mode")
    monkeypatch.syspath_prepend(tmp_path)

    def job():
        import mlflow
        import wandb

        assert wandb.init(mode="online") == os.environ["WANDB_MODE"] == "disabled"
        with mlflow.start_run():
            train(after_epoch=lambda _: mlflow.log_metric("loss", 1.0))

    assert runs_clean(job).epochs >= 2
