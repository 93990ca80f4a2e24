"""The examples of the rules that compare runs: the wrong lines fire one, and the right ones are quiet."""

import pytest
from preflight.scripts import checked

from docs import pairs
from lightning_ddp_guard.core.rule import RULES


@pytest.mark.parametrize("rule", [r for r in RULES.values() if r.family == "parity"], ids=lambda rule: rule.id)
def test_the_example(rule, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrong, right = (checked(lambda code=code: pairs.run(rule.id, code)) for code in pairs.pair_of(rule))
    assert rule.id in {finding.rule for finding in wrong.report().findings if finding.at_least("warning")}, (
        wrong.texts()
    )
    assert right.exit_code() == 0, right.texts()
