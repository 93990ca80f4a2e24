"""The LightningCLI example."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import yaml
from support.ranks import run_command

EXAMPLE = Path(__file__).parents[2] / "examples/cli"
main = runpy.run_path(str(EXAMPLE / "train.py"))["main"]
OPTIONS = {"fail_on", "ignore", "fix", "report_dir", "every_n_steps", "hang_timeout", "on_hang"}


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


def fit(config, *arguments):
    return type(main(["fit", "--config", str(config), *arguments]).trainer.strategy).__name__


def printed(config, capsys):
    with pytest.raises(SystemExit) as exit_:
        fit(config, "--print_config")
    assert exit_.value.code == 0
    return capsys.readouterr().out


def test_the_strategy_by_name_from_the_command_line(tmp_path):
    done = run_command([sys.executable, EXAMPLE / "train.py", "fit", "-c", EXAMPLE / "by_name.yaml"], tmp_path)
    assert done.returncode == 0, done.stdout
    report = json.loads((tmp_path / "lightning_logs/version_0/ddp_guard/report.json").read_text())
    assert report["world_size"] == 2 and report["checks"]["diverged-weights"]["status"] == "passed"
    assert [line.startswith("ddp-guard: ") for line in done.stdout.splitlines()].count(True) == 2


def test_the_strategy_by_class_path_takes_its_options(launch):
    outcome = launch(lambda: fit(EXAMPLE / "by_class_path.yaml")).quiet()
    assert outcome.results == ["DDPGuardStrategy"] * 2
    assert outcome.report["checks"]["shared-randomness"]["reason"] == "ignored"


def test_callbacks_run_their_own_checks_only(launch):
    outcome = launch(lambda: fit(EXAMPLE / "callbacks.yaml")).quiet()
    assert outcome.status("unscaled-lr") == "passed"
    assert outcome.report["checks"]["non-finite-loss"]["reason"] == "LossGuard is not on"
    unscaled = launch(lambda: fit(EXAMPLE / "callbacks.yaml", "--model.lr=0.05")).stopped()
    assert unscaled.finding("unscaled-lr")["severity"] == "error"


def test_print_config_shows_the_options(capsys):
    strategy = yaml.safe_load(printed(EXAMPLE / "by_class_path.yaml", capsys))["trainer"]["strategy"]
    assert OPTIONS | {"start_method", "process_group_backend"} <= set(strategy["init_args"])
    callbacks = yaml.safe_load(printed(EXAMPLE / "callbacks.yaml", capsys))["trainer"]["callbacks"]
    assert all(set(callback["init_args"]) >= OPTIONS for callback in callbacks)
    assert callbacks[4]["init_args"]["reference_lr"] == 0.05


@pytest.mark.parametrize("name", ["by_name.yaml", "by_class_path.yaml", "callbacks.yaml"])
def test_a_printed_config_loads_and_trains(launch, tmp_path, capsys, name):
    (config := tmp_path / name).write_text(printed(EXAMPLE / name, capsys))
    assert printed(config, capsys) == config.read_text()
    assert launch(lambda: fit(config)).quiet().status("diverged-weights") == "passed"


def test_a_config_as_typed_on_windows(launch, tmp_path):
    text = (EXAMPLE / "by_class_path.yaml").read_text()
    for clean, typed in {
        "fail_on: warning": "fail_on: ' Warning '",
        "[shared-randomness, scaling-efficiency]": "Shared_Randomness,  SCALING-EFFICIENCY",
        "fix: false": "fix: off",
        "every_n_steps: 50": "every_n_steps: 5e1",
        "hang_timeout: 90.5": "hang_timeout: 1e2",
    }.items():
        assert clean in text
        text = text.replace(clean, typed)
    (config := tmp_path / "typed.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    checks = launch(lambda: fit(config)).quiet().report["checks"]
    assert checks["shared-randomness"]["reason"] == checks["scaling-efficiency"]["reason"] == "ignored"
