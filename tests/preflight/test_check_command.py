"""`ddp-guard check` and `assert_check`: exit codes, the report, and bad input."""

import json
import os
import re
from pathlib import Path

import pytest
from preflight.scripts import classify, train

from lightning_ddp_guard import assert_check
from lightning_ddp_guard.cli import main

HEAD = "from preflight.scripts import *\nimport numpy as np\n"
SAME_ORDER = f"{HEAD}DistributedSampler.set_epoch = lambda *_: None\ntrain()"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(script, *options):
    Path("train.py").write_text(script)
    return main(["check", "--timeout", "90", *options, "train.py"])


def test_progress_then_a_line_a_question_then_the_findings(capsys):
    assert check(SAME_ORDER, "--json", "out.json", "--world_size", "8") == 1
    printed = capsys.readouterr()
    assert "cut short" in printed.err
    assert re.match(
        r"rules +repeated-epoch-order fired.*\nparity +match.*\nresume +skipped.*\n\nerror\[repeated-", printed.out
    )
    report = json.loads(Path("out.json").read_text())
    assert (report["check"]["world_size"], report["parity"]["verdict"]) == (8, "match")
    statuses = [report["checks"][rule]["status"] for rule in ("repeated-epoch-order", "gradient-scale")]
    assert statuses == ["fired", "passed"]
    assert main(["report", "out.json"]) == 1 and sorted(os.listdir()) == ["out.json", "train.py"]


def test_an_ignored_rule_leaves_it_clean():
    assert check(SAME_ORDER, "--ignore", "Repeated_Epoch_Order", "--report-dir", "report") == 0
    assert sorted(os.listdir("report")) == ["report.html", "report.json", "runs"]


def test_an_undecided_parity_is_exit_3_and_hides_no_other_answer(capsys):
    script = f"{HEAD}train(lambda m, x, y: classify(m, x + torch.tensor(np.random.rand(*x.shape)).float(), y))"
    assert check(script) == 3
    assert re.search(r"(?s)rules +none fired.*parity +inconclusive.*cannot compare", capsys.readouterr().out)


def test_a_script_that_fails_late_is_exit_2_with_the_answers_so_far(capsys):
    assert check(f"{HEAD}train(after_epoch=lambda model: model.missing)") == 2
    assert re.search(r"(?s)parity +match.*AttributeError at train.py:3", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--world-size", "1"], "world_size must be a whole number from 2"),
        (["--ignore", "unscaled-rl"], "Did you mean 'unscaled-lr'"),
        (["--reference-lr", "0.1"], "reference_batch_size is missing"),
        ([], "without calling Trainer.fit or taking an optimizer step"),
    ],
)
def test_bad_input_is_exit_2_with_its_cause(options, cause, capsys):
    assert check("", *options) == 2
    assert cause in capsys.readouterr().err


def test_the_assertion_is_the_whole_check():
    assert_check(train, timeout=90)
    with pytest.raises(AssertionError, match=r"(?s)unscaled-lr.*gradient-scale"):
        assert_check(
            lambda: train(lambda model, x, y: classify(model, x, y) * len(x)),
            world_size=32,
            reference_lr=0.1,
            reference_batch_size=4,
            timeout=90,
        )
