"""`[tool.ddp-guard]`: one file for a Trainer, `watch`, `run` and `check`."""

import os
from pathlib import Path

import pytest
from preflight.test_check_command import SAME_ORDER, check
from reports.test_runs import LogsLocally
from support.jobs import Classifier, fit, held_out
from support.loops import loud, train, watched

import lightning_ddp_guard as guard
from lightning_ddp_guard.checks import defaults
from lightning_ddp_guard.cli import main
from lightning_ddp_guard.core.options import resolve


@pytest.fixture
def configure(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    return lambda text, title="ddp-guard": (tmp_path / "pyproject.toml").write_text(f"[tool.{title}]\n{text}")


def test_an_argument_beats_a_variable_which_beats_the_file(configure, monkeypatch, tmp_path):
    configure('Fail-On = "Never"\nhang_timeout = 5\n"on hang" = "abort"\nreport-dir = "out"\nfix = true', "DDP_Guard")
    monkeypatch.setenv("DDP_GUARD_HANG_TIMEOUT", "7")
    monkeypatch.setenv("DDP_GUARD_ON_HANG", "abort")
    chosen = resolve({"on_hang": "report"})
    assert (chosen.fail_on, chosen.hang_timeout, chosen.on_hang) == ("never", 7, "report")
    assert chosen.report_dir == str(tmp_path / "out") and "unscaled-lr" in chosen.fix


def test_the_nearest_file_counts_and_a_strangers_broken_one_does_no_harm(configure):
    configure('fail-on = "never"')
    Path("pyproject.toml").write_text("[project")
    assert resolve().fail_on == "error"


def test_the_callbacks_arguments(configure):
    configure(
        'reference-lr = [0.1, 1e-3]\nreference-batch-size = 256\nrule = "sqrt"\nrequire = true\nqueues = ["*.bank"]'
    )
    own = defaults.by_family()
    assert own["LRScalingGuard"] == guard.LRScalingGuard([0.1, 0.001], 256, "sqrt")._settings
    assert own["SyncBatchNormGuard"].require and own["QueueGuard"].names("loss.bank")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('fail-in = "never"', "pyproject.toml: .* has no key 'fail-in'. Did you mean 'fail_on'"),
        ('ignore = ["unsynced"]', "pyproject.toml: ignore: 'unsynced' is not a rule"),
        ("every-n-steps = true", "pyproject.toml: every-n-steps=True is not valid"),
        ("fail-on = never", "pyproject.toml is not valid TOML.*line 2"),
        ("fail-on = 'never'\nfail_on = 'error'", "gives fail_on twice"),
    ],
)
def test_a_mistake_names_the_file_and_its_cause(configure, capsys, text, cause):
    configure(text)
    with pytest.raises(ValueError, match=cause):
        guard.DDPGuard()
    assert main(["run", "--", "true"]) == 2 and "pyproject.toml" in capsys.readouterr().err


@pytest.mark.parametrize("job", [lambda: fit(Classifier()) and None, watched(lambda: train() and None)])
def test_jobs_read_the_file_and_name_a_misspelt_variable_once(configure, launch, job):
    configure("reference-lr = 5\nreference-batch-size = 8\nfail-on = 'never'")
    run = launch(job, env={"DDP_GUARD_FAILON": "error"}).finished()
    assert run.finding("unscaled-lr")["severity"] == "error"
    assert "".join(run.logs).count("DDP_GUARD_FAILON has no effect. Did you mean 'DDP_GUARD_FAIL_ON'") == 1


def test_run_tells_its_ranks_where_the_file_is(configure, launch, monkeypatch, tmp_path_factory):
    configure("reference-lr = 5\nreference-batch-size = 8")

    def script():
        os.chdir(tmp_path_factory.getbasetemp())
        return watched(train)()

    assert loud(launch(script, env={"DDP_GUARD_RUN_FOLDER": os.getcwd()}).stopped()) == {"unscaled-lr"}


def test_check_reads_the_file(configure, capsys):
    configure("ignore = ['repeated-epoch-order:train*', 'split-leak:typo']")
    assert check(SAME_ORDER) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "matched nothing" in line] == [
        "ddp-guard: note: ignore='split-leak:typo' matched nothing."
    ]


def test_an_ignore_that_matched_nothing_is_noted(launch):
    ignore = ["unsynced-metric:loc*", "unsynced-metric:val/typo", "split-leak"]
    run = launch(lambda: fit(LogsLocally(), guarded={"ignore": ignore}) and None).quiet()
    assert run.report["unmatched_ignores"] == ["unsynced-metric:val/typo"] and run.logs[0].count("matched nothing") == 1


def test_an_ignore_that_matched_in_an_earlier_stage_of_other_processes_is_not_noted(launch):
    def job():
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        trainer = fit(
            model := LogsLocally(), devices=2, guarded={"ignore": "unsynced-metric:loc*", "start_method": "fork"}
        )
        trainer.test(model, held_out(), verbose=False)

    run = launch(job, ranks=1).quiet()
    assert run.report["run"]["stages"] == ["fit", "test"] and "matched nothing" not in run.logs[0]
