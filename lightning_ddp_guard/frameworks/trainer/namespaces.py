"""`lightning.pytorch` and `pytorch_lightning`, which may both be installed, at different versions."""

import importlib
import inspect
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.core.text import suggest

_SHARED = ("log", "rank_zero_deprecation_category")


def _installed() -> list[ModuleType]:
    """Importing a namespace claims the logger that both share. It stays with the one that the user imported."""
    names = ("lightning.pytorch", "pytorch_lightning")
    shared = {name: getattr(rank_zero, name) for name in _SHARED if hasattr(rank_zero, name)}
    found = [importlib.import_module(names[0])]
    with suppress(Exception):  # absent or broken: jobs in the other namespace must still run
        found.append(importlib.import_module(names[1]))
    vars(rank_zero).update(shared)
    return found


NAMESPACES = _installed()

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningModule as LightningModule
    from lightning.pytorch import Trainer as Trainer
    from lightning.pytorch.strategies import Strategy as Strategy
else:
    LightningModule, Trainer = NAMESPACES[0].LightningModule, NAMESPACES[0].Trainer  # for annotations
    Strategy = NAMESPACES[0].strategies.Strategy

    class Callback(*(namespace.Callback for namespace in NAMESPACES)):
        """A callback that both Trainers accept. Lightning 1.9 gives these two hooks one more argument."""

        def on_before_optimizer_step(self, *args: object, **kwargs: object) -> None: ...

        def on_predict_epoch_end(self, *args: object, **kwargs: object) -> None: ...


def classes(path: str) -> tuple[type, ...]:
    """One class in every namespace that has it, such as `"callbacks.EarlyStopping"`, for `isinstance`."""
    package, name = path.split(".")
    found = (getattr(getattr(namespace, package), name, None) for namespace in NAMESPACES)
    return tuple(cls for cls in found if cls is not None)


def namespace_of(trainer: Trainer) -> ModuleType:
    return next(namespace for namespace in NAMESPACES if isinstance(trainer, namespace.Trainer))


def _arguments(cls: type) -> set[str]:
    methods = (vars(base).get("__init__") for base in cls.__mro__[:-1])
    return {name for method in methods if method for name in inspect.signature(method).parameters}


def takes_argument(cls: type, name: str) -> bool:
    return name in _arguments(cls)


def check_ddp_arguments(strategy: type, given: Iterable[str]) -> None:
    """Lightning hands unknown arguments to DDP, where a typo would fail only after every rank has started."""
    valid = (_arguments(strategy) | _arguments(DistributedDataParallel)) - {
        "self",
        "args",
        "kwargs",
        "module",
    }
    for name in given:
        if name not in valid:
            raise TypeError(f"{strategy.__name__} takes no argument {name!r}. {suggest(name, valid)}")
