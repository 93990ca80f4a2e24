"""What importing costs and does, each in a fresh interpreter."""

import sys

import pytest
from support.ranks import run_command


def run(code, folder):
    done = run_command([sys.executable, "-c", code], folder)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_the_command_and_the_rules_need_no_torch(tmp_path):
    code = """
import sys
sys.modules["torch"] = None
import lightning_ddp_guard
from lightning_ddp_guard import cli
assert lightning_ddp_guard.Finding and cli.main(["rules"]) == cli.main(["explain", "split-leak"]) == 0
"""
    assert "gradient-scale" in run(code, tmp_path)


@pytest.mark.parametrize(
    "imports",
    [
        "import lightning_ddp_guard; import lightning.pytorch as pl",
        "import pytorch_lightning as pl; import lightning_ddp_guard",
        "from lightning_ddp_guard import DDPGuard; import pytorch_lightning as pl",
    ],
)
def test_the_strategy_is_registered_in_any_order_of_imports(tmp_path, imports):
    code = f"{imports}; print(type(pl.strategies.StrategyRegistry.get('ddp_guard')).__name__)"
    assert run(code, tmp_path).split()[-1] == "DDPGuardStrategy"
