import os

os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive the forks that tests make
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch._dynamo  # noqa: F401  (optimizers import it; pay for that once, before forking)
from hypothesis import settings
from support.ranks import LOOPBACK, Launcher

from lightning_ddp_guard.report import html

html._template()  # or every run would compile it

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DDP_GUARD", "PL_")):
            monkeypatch.delenv(name)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def launch(tmp_path):
    """Run a function on real ranks, each a fork of this process."""
    return Launcher(tmp_path)
