"""`lightning.pytorch` and `pytorch_lightning`, which may both be installed, at different versions."""

import importlib
import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import lightning.pytorch
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.core.text import suggest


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
        """A callback that both Trainers accept. Lightning 1.9 gives these two hooks one more argument."""

        def on_before_optimizer_step(self, *args: Any, **kwargs: Any) -> None: ...

        def on_predict_epoch_end(self, *args: Any, **kwargs: Any) -> None: ...


def classes(path: str) -> Any:
    """One class in every namespace that has it, such as `"callbacks.EarlyStopping"`, for `isinstance`."""
    package, name = path.split(".")
    found = (getattr(getattr(namespace, package), name, None) for namespace in NAMESPACES)
    return tuple(cls for cls in found if cls is not None)


def namespace_of(trainer: Any) -> ModuleType:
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
