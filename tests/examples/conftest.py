import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import sklearn.datasets  # noqa: F401  (pay for the import once, before forking)

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def as_user(launch, tmp_path):
    """Call a function in a fork that is no rank itself, so that Lightning starts the ranks."""

    def call(function):
        def job():
            for name in ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "DDP_GUARD_REPORT_DIR"):
                del os.environ[name]
            tempfile.tempdir = str(tmp_path)
            return function()

        return launch(job, ranks=1, deadline=240)

    return call


@pytest.fixture
def script(as_user):
    """Run an example from its command line. The outcome's one result is the exit status."""

    def run(name, *arguments):
        def main():
            sys.argv = [name, *map(str, arguments)]
            try:
                runpy.run_path(str(EXAMPLES / name), run_name="__main__")
            except SystemExit as stop:
                return stop.code
            return 0

        return as_user(main).finished()

    return run
