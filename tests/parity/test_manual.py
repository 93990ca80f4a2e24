"""The snippets of docs/parity.md, run as a reader would."""

import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from support.ranks import run_command

MANUAL = (Path(__file__).parents[2] / "docs" / "parity.md").read_text()


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def without_numbers(text):
    return re.sub(r"\d[\d.e+-]*", "", text)


def test_the_command_prints_what_the_manual_shows(tmp_path):
    (tmp_path / "train.py").write_text(snippets("python")[0])
    ((tool, *arguments),) = map(shlex.split, snippets("sh"))
    done = run_command([Path(sys.executable).with_name(tool), *arguments], tmp_path)
    assert done.returncode == 1, done.stdout
    assert without_numbers(snippets("text")[0]) in without_numbers(done.stdout.replace(str(tmp_path), "/project"))
    assert sorted(os.listdir(tmp_path)) == ["parity.json", "train.py"]
    report = json.loads((tmp_path / "parity.json").read_text())
    assert report["parity"]["verdict"] == "mismatch" and report["parity"]["gradient_error"] > 0.05
    assert [finding["rule"] for finding in report["findings"]] == ["batch-coupled-loss"]


def test_the_assertion_fails_until_the_fix_is_applied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, suite = snippets("python")
    Path("suite.py").write_text(suite)
    users_test = runpy.run_path("suite.py")["test_ranks_compute_what_one_process_would"]
    Path("train.py").write_text(script)
    with pytest.raises(AssertionError, match="batch-coupled-loss"):
        users_test()
    features = "F.normalize(self.encoder(view))"
    fixed = script.replace(features, f"lightning_ddp_guard.gather({features})")
    Path("train.py").write_text(f"import lightning_ddp_guard\n{fixed}")
    users_test()
