"""The same ranks and clean environment as `tests/`. `make compat` runs each file where its libraries are."""

import os

from conftest import clean_environment, launch  # noqa: F401

os.environ["HF_HUB_OFFLINE"] = "1"
