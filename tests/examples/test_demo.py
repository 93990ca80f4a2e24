import importlib
import re

import pytest


@pytest.fixture(autouse=True)
def short_epochs(importable_examples, monkeypatch):
    views = importlib.import_module("contrastive").TwoViews
    monkeypatch.setattr(views, "images", views.images[:192])


def test_the_demo_shows_five_findings_and_then_a_clean_job(script):
    outcome = script("demo.py")
    faulty, corrected = outcome.logs[0].split("The same job, corrected")
    heading = r"^(?:error|warning)\[([a-z-]+)\]"

    assert outcome.results == [0], outcome.logs[0]
    assert sorted(re.findall(heading, faulty, re.M)) == [
        "repeated-epoch-order",
        "ungathered-queue",
        "unscaled-lr",
        "unsynced-batchnorm",
        "unsynced-metric",
    ]
    assert re.findall(heading, corrected, re.M) == []
    assert "crashed" not in outcome.logs[0]
    assert {path.stem for path in outcome.folder.iterdir()} == {"rank0"}  # the launcher's own files


def test_the_demo_fails_when_a_fault_is_missed(script, monkeypatch):
    monkeypatch.setenv("DDP_GUARD_IGNORE", "ungathered-queue")

    outcome = script("demo.py")

    assert outcome.results == [1]
    assert re.findall(r"MISSED +(\S+)", outcome.logs[0]) == ["ungathered-queue"]
