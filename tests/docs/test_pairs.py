"""Each rule's example on real ranks: the wrong lines fire it, and the right ones are quiet."""

import pytest

from docs import pairs
from lightning_ddp_guard.checks import catalog  # noqa: F401
from lightning_ddp_guard.core.rule import RULES

RUNTIME_RULES = [rule for rule in RULES.values() if rule.family != "parity"]
HANGS = ("collective-mismatch", "stalled-rank")


@pytest.mark.parametrize("rule", RUNTIME_RULES, ids=lambda rule: rule.id)
def test_the_example(launch, rule):
    env = {"DDP_GUARD": "1"} | ({"DDP_GUARD_HANG_TIMEOUT": "2"} if rule.id in HANGS else {})
    env |= {"DDP_GUARD_EVERY_N_STEPS": "1"} if rule.id == "scaling-efficiency" else {}
    wrong, right = (launch(lambda code=code: pairs.run(rule.id, code), env=env) for code in pairs.pair_of(rule))
    assert not wrong.finding(rule.id)["caused_by"]
    assert [finding for finding in right.quiet().findings(rule.id) if not finding["repaired"]] == []
