"""One real run of each way to start ranks on one machine."""

import json
import os
import sys
from pathlib import Path

import pytest
from launchers.job import Model, trainer_for
from support.ranks import run_command

import lightning_ddp_guard as guard

TESTS = Path(__file__).parents[1]
JOB = TESTS / "launchers/job.py"

SPAWNING = """
import lightning_ddp_guard as guard
from launchers.job import Model, trainer_for

if __name__ == "__main__":
    trainer = trainer_for("ddp_guard_spawn")
    try:
        trainer.fit(Model(faulty=True))
    except guard.DDPGuardError as error:
        print("caught", [finding.rule for finding in error.findings])
        print("readable", error.findings[0] in trainer.strategy.findings)
"""


def report_in(folder):
    return json.loads((folder / "ddp_guard/report.json").read_text())


def test_ddp_is_guarded_by_the_variable_alone_and_stops(tmp_path):
    variables = {"DDP_GUARD": "1", "DDP_GUARD_FAIL_ON": "warning"}
    done = run_command([sys.executable, JOB, "ddp", "faulty", 1], tmp_path, variables)
    assert done.returncode != 0
    assert done.stdout.count("warning[unsynced-metric] mean") == 1, done.stdout
    assert "finished" not in done.stdout and done.stdout.count("Traceback") == done.stdout.count("DDPGuardError") == 1
    stop = done.stdout[done.stdout.index("Traceback") :].splitlines()
    assert len(stop) < 20 and stop[-1].endswith("more: ddp-guard explain unsynced-metric"), done.stdout
    assert f"  --> {JOB}:17" in stop
    assert report_in(tmp_path)["checks"]["unsynced-metric"]["status"] == "fired"
    assert "unsynced-metric" in (tmp_path / "ddp_guard/report.html").read_text()


def test_installing_changes_nothing_for_a_job_that_does_not_ask(tmp_path):
    script = "from launchers.job import *; trainer_for('auto', devices=1).fit(Model(True)); print(*sys.modules)"
    script += "; import lightning_ddp_guard, lightning_utilities.core.rank_zero as r; print('logger:' + r.log.name)"
    script += "; trainer_for('ddp_guard')"
    done = run_command([sys.executable, "-c", script], tmp_path, {"PYTHONPATH": str(TESTS)})
    assert done.returncode == 0, done.stdout
    assert [word for word in done.stdout.split() if word.startswith("lightning_ddp_guard")] == [
        "lightning_ddp_guard_autoload"
    ]
    assert list(tmp_path.iterdir()) == []
    assert "logger:lightning.pytorch." in done.stdout  # nor does importing it, which loads the other namespace


def test_the_parent_of_spawned_ranks_catches_the_error_as_itself(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    (temporary := tmp_path / "temporary").mkdir()
    variables = {"PYTHONPATH": str(TESTS), "DDP_GUARD_FAIL_ON": "warning", "TMPDIR": str(temporary)}
    done = run_command([sys.executable, "train.py"], tmp_path, variables)
    assert done.returncode == 0, done.stdout
    assert "caught ['unsynced-metric']\nreadable True" in done.stdout
    assert report_in(tmp_path)["world_size"] == 2
    assert list(temporary.glob("*ddp-guard*")) == []


@pytest.fixture
def in_notebook(launch):
    """One process that is no rank yet, and forks its own."""

    def cell(code):
        for name in ("LOCAL_RANK", "WORLD_SIZE", "NODE_RANK"):
            del os.environ[name]
        sys.ps1 = ">>> "  # how Lightning knows an interactive session
        return code()

    return lambda code: launch(lambda: cell(code), ranks=1).finished()


def loud(findings):
    return [finding.rule for finding in findings if finding.severity != "info"]


def test_a_notebook_reads_the_findings_of_each_trainer(in_notebook):
    def cells():
        callback, seen = guard.DDPGuard(), []
        for faulty in (True, False):
            trainer_for("ddp_notebook", callbacks=[callback]).fit(Model(faulty))
            seen.append(loud(callback.findings))
        return seen

    assert in_notebook(cells).results == [[["unsynced-metric"], []]]


def test_a_notebook_catches_the_error_and_trains_again(in_notebook):
    def cells():
        with pytest.raises(guard.DDPGuardError) as caught:
            trainer_for(guard.DDPGuardStrategy(start_method="fork", fail_on="warning")).fit(Model(True))
        trainer = trainer_for("ddp_guard_notebook")
        trainer.fit(Model(False))
        return loud(caught.value.findings), loud(trainer.strategy.findings), trainer.state.finished

    assert in_notebook(cells).results == [(["unsynced-metric"], [], True)]


def test_another_error_of_a_forked_rank_is_not_taken_for_the_guards(in_notebook):
    class Broken(Model):
        def on_train_start(self):
            raise KeyError("the user's own")

    def cells():
        callback = guard.DDPGuard(fail_on="warning")
        with pytest.raises(guard.DDPGuardError):
            trainer_for("ddp_fork", callbacks=[callback]).fit(Model(True))
        with pytest.raises(Exception, match="the user's own") as caught:
            trainer_for("ddp_fork", callbacks=[callback]).fit(Broken(False))
        return caught.type.__name__

    assert in_notebook(cells).results == ["ProcessRaisedException"]


def test_forked_ranks_see_a_later_stage_in_the_same_report(in_notebook):
    class Tested(Model):
        def test_step(self, batch):
            self.log("score", batch.mean(), sync_dist=True)

    def cells():
        trainer, model = trainer_for("ddp_guard_fork"), Tested(True)
        trainer.fit(model)
        trainer.test(model, model.train_dataloader())
        return loud(trainer.strategy.findings)

    outcome = in_notebook(cells)
    assert outcome.results == [["unsynced-metric"]]
    assert outcome.report["run"]["stages"] == ["fit", "test"]
