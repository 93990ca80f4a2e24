"""Long runs and sweeps: no finding and no work is lost, and the report is true at any moment."""

import csv
import json
import math
import os
import signal
import socket
import sys
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from support.jobs import QUIET, Classifier, Validating, fit, held_out, shuffled
from support.loops import train, watched
from support.meshes import fit_on_a_mesh
from support.ranks import rank
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ddp_guard as guard
from lightning_ddp_guard.cli import main
from lightning_ddp_guard.report import folder, live

SAVES = {"enable_checkpointing": True, "max_epochs": 4}


class LogsLocally(Validating):
    """From its second epoch on."""

    def __init__(self, key="local"):
        super().__init__()
        self.key = key

    def on_train_epoch_end(self):
        if self.current_epoch:
            self.log(self.key, float(self.global_rank))


def on_disk(folder="report"):
    return json.loads(Path(folder, "report.json").read_text())


def subjects_under(path):
    runs = folder.runs_under(str(path))
    return [[finding.subject for finding in run.report.findings if finding.at_least("warning")] for run in runs]


def test_a_second_trainer_keeps_the_first_ones_findings(launch, capsys):
    def job():
        fit(model := LogsLocally())
        if rank() == 0:
            pl.Trainer(**QUIET, devices=1, callbacks=[guard.DDPGuard()]).test(model, held_out(), verbose=False)

    run = launch(job).finished()
    assert run.report["world_size"] == 1 and subjects_under(run.folder) == [["local"], []]
    assert main(["report", str(run.folder), "--fail-on", "warning", "--html"]) == 0
    assert "warning[unsynced-metric] local" in capsys.readouterr().out
    assert "2 runs" in (page := (run.folder / "report/report.html").read_text()) and "unsynced-metric" in page


def test_jobs_that_share_a_folder_at_the_same_time(launch, tmp_path):
    def job():
        """Each process is a job of its own, and all find the same fault together."""
        name = os.environ.pop("LOCAL_RANK")
        recipe = guard.LRScalingGuard(reference_lr=1 + int(name), reference_batch_size=8, fail_on="never")
        pl.Trainer(**QUIET, devices=1, max_epochs=1, callbacks=[recipe]).fit(Classifier(), shuffled())

    launch(job, ranks=4, env={"DDP_GUARD_REPORT_DIR": str(tmp_path / "shared")}).finished()
    runs = folder.runs_under(str(tmp_path / "shared"))
    assert len({run.report.findings[0].message for run in runs}) == len(runs) == 4
    assert {run.report.sections["status"] for run in runs} == {"finished"}


@pytest.mark.parametrize(
    "content",
    [(Path(__file__).parents[1] / "units/stored/report-schema-1.json").read_bytes(), b"not a report"],
    ids=["release", "foreign"],
)
def test_what_an_earlier_release_or_anyone_else_wrote_is_kept(launch, tmp_path, content):
    (tmp_path / "report.json").write_bytes(content)
    launch(watched(lambda: train() and None), env={"DDP_GUARD_REPORT_DIR": str(tmp_path)}).finished()
    assert [file.read_bytes() for file in tmp_path.glob("runs/earlier-*")] == [content]


@pytest.mark.parametrize("reference_lr", [0.05, 5])
def test_one_device_leaves_a_folder_only_with_something_to_say(launch, reference_lr):
    def job():
        recipe = guard.LRScalingGuard(reference_lr, 8, fail_on="never")
        pl.Trainer(**QUIET, devices=1, max_epochs=1, callbacks=[guard.DDPGuard(), recipe]).fit(Classifier(), shuffled())
        return os.path.exists("ddp_guard")

    assert launch(job, ranks=1, env={"DDP_GUARD_REPORT_DIR": ""}).finished().results == [reference_lr == 5]


@pytest.mark.parametrize("strategy", ["ddp_guard", "ddp_guard_fork"])
def test_a_stop_saves_the_work_and_the_job_resumes_from_it(launch, strategy):
    forks = strategy.endswith("fork")

    def job(**resume):
        if forks:
            del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        model = Classifier() if resume else LogsLocally()
        fit(model, strategy=strategy, devices=2, **SAVES, **resume)
        return model.weights()

    stopped = launch(job, 2 - forks, env={"DDP_GUARD_FAIL_ON": "warning"}).stopped()
    path = stopped.folder / "report/stopped.ckpt"
    assert f"ckpt_path={str(path)!r}" in stopped.logs[0] and "cannot write" not in stopped.logs[0]
    assert (stopped.report["status"], stopped.report["run"]["checkpoint"]) == ("stopped", str(path))
    assert torch.load(path, weights_only=True)["ddp_guard"]["format"] == 1
    if not forks:  # forked CPU ranks share their weights' memory
        unbroken = launch(lambda: job(ckpt_path=None)).quiet()
        assert launch(lambda: job(ckpt_path=path)).quiet().results == unbroken.results


def test_a_sharded_model_is_saved_too(launch):
    class Model(LogsLocally):
        def configure_model(self):
            fully_shard(self.body), fully_shard(self.head)

    run = launch(lambda: fit_on_a_mesh(Model(), **SAVES), env={"DDP_GUARD_FAIL_ON": "warning"}).stopped()
    assert len(list((run.folder / "report/stopped.ckpt").glob("*.distcp"))) == 2


@pytest.mark.parametrize(("value", "ranks", "reason"), [(1.0, [1], "weights differ"), (math.nan, [0, 1], "not finite")])
def test_spoilt_weights_are_not_saved(launch, value, ranks, reason):
    class Model(Classifier):
        def on_train_batch_end(self, *_):
            if self.global_step == 4 and rank() in ranks:
                self.head.bias.data[0] = value

    run = launch(lambda: fit(Model(), **SAVES)).stopped()
    assert reason in run.logs[0].partition("no checkpoint was saved")[2] and not list(run.folder.glob("report/*.ckpt*"))


def test_nothing_is_saved_before_a_step_or_where_the_trainer_saves_nothing(launch):
    def same_data():
        data = shuffled().dataset
        fit(
            Classifier(),
            DataLoader(data, 8, sampler=DistributedSampler(data, 2, 0)),
            accumulate_grad_batches=3,
            **SAVES,
        )

    for job in (same_data, lambda: fit(LogsLocally(), guarded={"fail_on": "warning"})):
        assert not list(launch(job).stopped().folder.glob("report/*.ckpt*"))


def test_another_runs_checkpoint_is_not_replaced_and_a_failed_save_hides_no_finding(launch, tmp_path):
    class CannotBeSaved(LogsLocally):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["unpicklable"] = (lambda: None) if on_disk(tmp_path)["status"] == "stopped" else None

    (tmp_path / "stopped.ckpt").write_text("theirs")
    env = {"DDP_GUARD_REPORT_DIR": str(tmp_path), "DDP_GUARD_FAIL_ON": "warning"}
    assert "could not be saved" in launch(lambda: fit(CannotBeSaved(), **SAVES), env=env).stopped().logs[0]
    run = launch(lambda: fit(LogsLocally(), **SAVES), env=env).stopped()
    (own,) = tmp_path.glob("stopped-*.ckpt")
    assert str(own) in run.logs[0] and (tmp_path / "stopped.ckpt").read_text() == "theirs"


def test_a_running_report_says_so_and_stays_fresh_until_the_job_is_killed(launch, capsys):
    class Model(Classifier):
        def on_train_epoch_end(self):
            while on_disk()["updated"] <= self.seen.setdefault("updated", on_disk()["updated"]):
                time.sleep(0.05)
            self.trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    def job():
        live.SECONDS_BETWEEN_SIGNS_OF_LIFE = (0.2, 0.2)
        fit(Model(), logger=CSVLogger(".", "sweep", 3))

    run = launch(job, env={"SLURM_JOB_ID": "4711"})
    assert (run.report["status"], run.report["hosts"]) == ("running", {"0-1": socket.gethostname()})
    assert datetime.fromisoformat(run.report["started"]) < datetime.fromisoformat(run.report["updated"])
    main(["report", str(run.folder), "--html"])
    for shown in (capsys.readouterr().out, (run.folder / "report/report.html").read_text()):
        assert "running, or killed: last alive" in shown and "logged as sweep/3, job 4711" in shown


@pytest.mark.parametrize("in_a_trainer", [False, True])
@pytest.mark.parametrize(("ending", "status"), [(None, "finished"), (KeyError(), "failed"), (SystemExit(3), "failed")])
def test_how_a_job_ends(launch, in_a_trainer, ending, status):
    def end():
        if ending and rank() == 1:
            raise ending

    class Model(Classifier):
        def on_train_epoch_start(self):
            self.current_epoch and end()

    def script():
        try:
            model = train()
            end()
            train(model)
        finally:
            torch.distributed.destroy_process_group()

    assert launch((lambda: fit(Model()) and None) if in_a_trainer else watched(script)).report["status"] == status


def test_findings_reach_the_loggers_with_their_text_while_the_job_runs(launch):
    calls = []

    class Run:
        """In place of the services' clients."""

        def log(self, *args, **kwargs):
            calls.append(("log", args, kwargs))

        log_batch = log

        def log_text(self, *args):
            calls.append(("log_text", args))

    def bare(kind, **fields):
        plain = {"experiment": Run(), "name": "", "version": 0, "run_id": "7", "finalize": lambda *_: None}
        logger = object.__new__(type("Service", (kind,), plain | {"log_hyperparams": lambda *_: None}))
        vars(logger).update(_prefix="", **fields)
        return logger

    class Model(LogsLocally):
        def on_train_epoch_start(self):
            if self.current_epoch == 2 and rank() == 0:
                with open("csv/version_0/metrics.csv") as file:
                    self.seen["csv"] = [row["ddp_guard/findings"] for row in csv.DictReader(file)]
                board = EventAccumulator("board/version_0").Reload()
                self.seen["board"] = board.Tensors("ddp_guard/unsynced-metric/text_summary")
                self.seen["calls"] = list(calls)

    def job():
        sys.modules |= {"wandb": SimpleNamespace(Table=dict), "mlflow.entities": SimpleNamespace(Metric=dict)}
        loggers = [
            CSVLogger(".", "csv", 0),
            TensorBoardLogger(".", "board", 0),
            bare(WandbLogger, _wandb_init={}),
            bare(MLFlowLogger, _log_batch_kwargs={}),
        ]
        fit(model := Model(), logger=loggers, max_epochs=3)
        return {name: str(seen) for name, seen in model.seen.items()}

    run = launch(job).finished()
    seen, title = run.results[0], "warning[unsynced-metric] local"
    assert title in seen["csv"] and title in seen["board"] and seen["calls"].count(title) == 2, run.logs[0]
    assert "('log_text', ('7', " in seen["calls"] and "'columns': ['severity'" in seen["calls"]


def test_a_password_in_the_folders_url_is_never_printed(launch, capsys):
    url = "nosuchprotocol://me:hunter2@store/run"
    saved = launch(
        lambda: fit(LogsLocally(), **SAVES),
        env={"DDP_GUARD_REPORT_DIR": "memory://me:hunter2@store/run", "DDP_GUARD_FAIL_ON": "warning"},
    )
    refused = launch(lambda: fit(Classifier()) and None, env={"DDP_GUARD_REPORT_DIR": url})
    assert main(["report", url]) == 2
    for shown in (saved.logs[0], refused.logs[0], capsys.readouterr().err):
        assert "me:***@store" in shown and "hunter2" not in shown


def test_an_exception_from_a_signal_handler_is_not_taken_for_a_failed_write(launch):
    """Under fork, Lightning's handler of SIGTERM can raise wherever the main thread is."""

    def job():
        save = folder.save

        def interrupted(report, *args):
            if report.sections["status"] == "finished":
                os.kill(os.getpid(), signal.SIGUSR1)
            return save(report, *args)

        folder.save = interrupted
        signal.signal(signal.SIGUSR1, lambda *_: {}["can only test a child process"])
        try:
            fit(Classifier())
        finally:
            while rank() == 0 and on_disk()["status"] == "running":
                time.sleep(0.05)

    run = launch(job)
    assert run.report["status"] == "finished" and "cannot write" not in run.logs[0]
