"""Experiment trackers, which would put a cut-short run on a team's dashboard."""

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

from wrapt import register_post_import_hook

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}
_MADE_INERT = ("mlflow", "comet_ml", "neptune", "clearml", "aim", "dvclive", "trackio", "litlogger")


class _InertModules:
    """A finder and loader of modules that accept any call."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        inert = name.partition(".")[0] in self._packages
        return ModuleSpec(name, self, is_package=True) if inert else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(getattr, MagicMock(name=module.__name__))


def _keep_disabled(wandb: ModuleType) -> None:
    """It stays itself, since scripts read their settings back from `wandb.config`. An argument beats its variable."""
    init = wandb.init
    vars(wandb).update(init=lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}), login=MagicMock())


def switch_off() -> None:
    os.environ.update(_VARIABLES)
    for name in [name for name in sys.modules if name.partition(".")[0] in _MADE_INERT]:
        del sys.modules[name]
    installed = {name for name in _MADE_INERT if importlib.util.find_spec(name)}
    sys.meta_path.insert(0, _InertModules(installed))
    register_post_import_hook(_keep_disabled, "wandb")
