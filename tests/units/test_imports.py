"""What importing costs and does, each in a fresh interpreter."""

import sys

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


def test_a_callback_can_be_the_first_import(tmp_path):
    """The launchers' tests have the package before Lightning, and after it."""
    code = "from lightning_ddp_guard import DDPGuard; import pytorch_lightning as pl"
    code += "; print(type(pl.strategies.StrategyRegistry.get('ddp_guard')).__module__)"
    assert run(code, tmp_path).split()[-1] == "lightning_ddp_guard.pytorch_lightning"
