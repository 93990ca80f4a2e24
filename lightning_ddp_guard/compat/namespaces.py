"""`lightning.pytorch` and `pytorch_lightning`, which may both be installed, at different versions."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import lightning.pytorch


def _installed() -> list[ModuleType]:
    try:
        return [lightning.pytorch, importlib.import_module("pytorch_lightning")]
    except Exception:  # absent or broken: jobs in the other namespace must still run
        return [lightning.pytorch]


NAMESPACES = _installed()

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(*(namespace.Callback for namespace in NAMESPACES)):
        """A callback that both Trainers accept."""


def classes(path: str) -> tuple[type, ...]:
    """One class in every namespace that has it, such as `"callbacks.EarlyStopping"`, for `isinstance`."""
    package, name = path.split(".")
    found = (getattr(getattr(namespace, package), name, None) for namespace in NAMESPACES)
    return tuple(cls for cls in found if cls is not None)


def namespace_of(trainer: Any) -> ModuleType:
    return next(namespace for namespace in NAMESPACES if isinstance(trainer, namespace.Trainer))
