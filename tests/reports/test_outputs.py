"""Where a run's results go, and what they must not hold."""

import csv
from html.parser import HTMLParser

import fsspec
import pytest
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from support.jobs import Classifier, fit
from support.ranks import rank
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_ddp_guard.cli import main

HOSTILE = '</code><script>alert(1)</script><img src="x">[bold red]{{ 7*7 }}[/]\x1b[2J\u202e'
AS_TEXT = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


class LogsLocally(Classifier):
    key = "local"

    def on_train_epoch_end(self):
        self.log(self.key, float(rank()))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_hostile_name_stays_text_everywhere(launch, capsys):
    def job():
        model = LogsLocally()
        model.key = HOSTILE
        fit(model, guarded={"fail_on": "warning"})

    outcome = launch(job).stopped()
    assert outcome.finding("unsynced-metric")["subject"] == HOSTILE
    page = Page((outcome.folder / "report/report.html").read_text())
    assert not page.tags & {"script", "img"}
    main(["report", str(outcome.folder / "report")])
    for shown in (page.text, capsys.readouterr().out, *outcome.logs):
        assert AS_TEXT in shown and "\x1b[2J" not in shown and "\u202e" not in shown


def test_secret_hyperparameters_that_differ_are_masked(launch):
    def job():
        model = Classifier()
        secrets = {"wandb_api_key": f"hunter{rank()}", "db": {"pin": 987654320 + rank()}}
        model.save_hyperparameters(secrets | {"url": f"postgres://me:hunter{rank()}@db", "dropout": rank() / 8})
        fit(model)

    outcome = launch(job).finished()
    written = "".join([*outcome.logs, *(file.read_text() for file in (outcome.folder / "report").rglob("*.*"))])
    assert outcome.findings("mismatched-config") and "db.pin" in written
    assert "hunter" not in written and "98765432" not in written


@pytest.mark.parametrize("logger", [False, True])
def test_a_log_folder_behind_fsspec(launch, logger):
    def job():
        root = "memory://bucket/run"
        fit(LogsLocally(), default_root_dir=root, logger=logger and CSVLogger(root))
        written = [path for path in fsspec.filesystem("memory").find("/") if "ddp_guard/report" in path]
        return written, written and main(["report", f"memory:/{written[0].rpartition('/')[0]}", "--fail-on=warning"])

    outcome = launch(job, env={"DDP_GUARD_REPORT_DIR": ""}).finished()
    folder = "/bucket/run/lightning_logs/version_0/ddp_guard" if logger else "/bucket/run/ddp_guard"
    assert outcome.results == [([f"{folder}/report.html", f"{folder}/report.json"], 1), ([], [])]
    assert not list(outcome.folder.glob("memory*"))


@pytest.mark.parametrize("folder", ["rank0.log/inside-a-file", "nosuchprotocol://bucket"])
def test_a_folder_that_cannot_be_written_costs_one_warning(launch, folder):
    outcome = launch(lambda: fit(LogsLocally()).current_epoch, env={"DDP_GUARD_REPORT_DIR": folder}).finished()
    assert outcome.results == [2, 2]
    assert "".join(outcome.logs).count("cannot write the report") == 1


@pytest.mark.parametrize("fail_on", ["error", "warning"])
def test_counts_reach_the_loggers_also_when_the_job_is_stopped(launch, fail_on):
    def job():
        loggers = [CSVLogger(".", "csv", 0), TensorBoardLogger(".", "board", 0)]
        fit(LogsLocally(), logger=loggers, guarded={"fail_on": fail_on})

    outcome = launch(job)
    notes = len(outcome.findings()) - 1
    counts = {"ddp_guard/errors": 0, "ddp_guard/warnings": 1, "ddp_guard/notes": notes}
    assert outcome.errors == [None if fail_on == "error" else "DDPGuardError"] * 2
    with open(outcome.folder / "csv/version_0/metrics.csv") as file:
        last = list(csv.DictReader(file))[-1]
    assert {name: float(last[name]) for name in counts} == counts
    board = EventAccumulator(str(outcome.folder / "board/version_0")).Reload()
    assert {name: board.Scalars(name)[-1].value for name in counts} == counts


def test_the_counts_and_the_report_cost_no_collective(launch):
    def collectives(stock):
        fit(LogsLocally(), logger=CSVLogger("."), stock=stock)
        return dist.group.WORLD._get_sequence_number_for_group()

    guarded, stock = (launch(lambda stock=stock: collectives(stock)).finished().results for stock in (False, True))
    assert guarded == stock and min(stock) > 0
