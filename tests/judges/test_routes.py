"""The fix for unsynced gradients follows from what the job was seen to do."""

import pytest

from lightning_ddp_guard.checks.divergence.judges.routes import Route, explain
from lightning_ddp_guard.frameworks.trainer.wording import TRAINER_WORDS


@pytest.mark.parametrize(
    ("route", "advice"),
    [
        (Route("unseen", manual=True), "manual_backward"),
        (Route("unseen"), "through the DDP wrapper"),
        (Route("unsynced", manual=True), "outside no_sync"),
        (Route(manual=True, static_graph=True), "drop static_graph=True"),
        (Route(comm_hook=True), "have the hook all-reduce"),
        (Route(manual=True), "test the link"),
        (Route(), "test the link"),
    ],
)
def test_each_route_has_its_own_fix(route, advice):
    _, fix, _ = explain("reducer", route, TRAINER_WORDS)
    assert advice in fix and ("manual_backward" in fix) == (advice == "manual_backward")
