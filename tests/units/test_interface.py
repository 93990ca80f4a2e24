"""What users' programs and files rely on."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from support.jobs import Classifier, make_trainer, shuffled, trained

import lightning_ddp_guard as guard
from lightning_ddp_guard.checks.families import FAMILIES
from lightning_ddp_guard.core.judge import JUDGES
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.report import files

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: guard.DDPGuard(ignore=["unsynced-metrics"]), "Did you mean 'unsynced-metric'"),
        (lambda: guard.DDPGuardStrategy(fail_on="warn"), "Did you mean 'warning'"),
        (lambda: guard.DDPGuard(fix="ungathered-queue"), "has no repair"),
        (lambda: guard.DDPGuard(every_n_steps=0), "whole number, 1 or more"),
        (lambda: guard.HangGuard(hang_timeout=-1), "above 0"),
        (lambda: guard.SyncBatchNormGuard(min_batch_size=2.5), "whole number"),
        (lambda: guard.LRScalingGuard(reference_lr=0.1), "reference_batch_size is missing"),
        (lambda: guard.LRScalingGuard(0.1, 256, "squareroot"), "Did you mean 'sqrt'"),
        (lambda: guard.DDPGuardStrategy(failon="never"), "Did you mean 'fail_on'"),
    ],
)
def test_bad_input_fails_when_the_object_is_made(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_error_survives_pickling():
    error = guard.DDPGuardError([guard.Finding("duplicated-data", "error", "train loader 0", "The same.")])
    assert pickle.loads(pickle.dumps(error)).findings == error.findings


def test_public_names_and_rule_ids_are_kept():
    released = json.loads((STORED / "names.json").read_text())
    assert all(hasattr(guard, name) for name in released["names"]) and set(released["rules"]) <= set(RULES)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_rule_is_documented_checked_and_tested(rule):
    assert len(rule.summary()) < 80 and len(rule.documentation()) > 200 and rule.example().count("```python") == 2
    if family := FAMILIES.get(rule.family):
        assert any(rule in observer.rules for observer in family.observers)
        assert any(rule in judge.evidence_for for judge in JUDGES.values())
        assert rule.repairable == any(rule in repair.rules for repair in family.repairs)
    assert family or rule.family == "parity"
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].glob("[rp]*/test_*.py"))
    assert re.search(f"[\"']{rule.id}[\"']", tests)


def test_every_fix_is_tried():
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].glob("fixes/test_*.py"))
    tried = set(re.findall(r'prove\(\s*"([a-z-]+)"', tests))
    # Parity's fixes are tried with its causes, and a measurement stays whatever is done about it.
    assert {rule.id for rule in RULES.values() if rule.family != "parity"} - tried == {"scaling-efficiency"}


def test_a_schema_1_report_opens_whole():
    path = STORED / "report-schema-1.json"
    stored, opened = json.loads(path.read_text()), files.read_json(str(path)).to_dict()
    for before, now in zip(stored.pop("findings"), opened.pop("findings"), strict=True):
        assert before.items() <= now.items() and now["location"] is None
    assert opened == stored


def test_format_1_checkpoint_state_is_understood(launch):
    def job():
        trainer = make_trainer(stock=True, max_epochs=2)
        trainer.fit(Classifier(), shuffled())
        checkpoint = trainer._checkpoint_connector.dump_checkpoint()
        checkpoint["ddp_guard"] = json.loads((STORED / "checkpoint-state-1.json").read_text())
        torch.save(checkpoint, name := f"old{trainer.global_rank}.ckpt")
        return trained(Classifier(), ckpt_path=name, max_epochs=3)

    assert "global batch of 4 and this run has 16" in launch(job).finding("unscaled-lr")["message"]
