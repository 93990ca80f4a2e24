"""Where Lightning 1.9, which lightning-bolts needs, keeps its Trainer, its loaders and their iterators."""

import weakref
from collections.abc import Mapping, Sequence
from typing import cast

from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.taps.patches import private


def applies(trainer: Trainer) -> bool:
    return hasattr(trainer, "reset_train_dataloader")


def trainer_of(module: object) -> Trainer | None:
    """There a module holds a weak proxy, whose methods are still bound to the Trainer itself."""
    held = getattr(module, "_trainer", None)
    return cast(Trainer, private(held, "__repr__.__self__")) if isinstance(held, weakref.ProxyType) else held


def _paired(loaders: object, parts: object) -> list[object]:
    """The entries of `parts` that stand where `loaders` has a loader."""
    if isinstance(loaders, Mapping) and isinstance(parts, Mapping):
        parts = [parts[key] for key in loaders if key in parts]  # a transfer hook may have taken some
        loaders = list(loaders.values())
    if isinstance(loaders, Sequence) and isinstance(parts, Sequence):
        return [leaf for loader, part in zip(loaders, parts) for leaf in _paired(loader, part)]
    return [parts]


def uncycled(value: object, inner: str = "loader") -> object:
    """Each of several training loaders is wrapped, to start again until the longest ends."""
    return private(value, inner) if type(value).__name__ == "CycleIterator" else value


def training_loaders(trainer: Trainer) -> list[object]:
    if trainer.train_dataloader is None:
        return []
    return [uncycled(loader) for loader in split_by_loader(trainer, trainer.train_dataloader.loaders)]


def split_by_loader(trainer: Trainer, batch: object) -> list[object]:
    return _paired(private(trainer, "train_dataloader.loaders"), batch)


def training_iterators(trainer: Trainer) -> list[object]:
    iterators = private(trainer, "train_dataloader._iterator._loader_iters")
    return [uncycled(iterator, "_loader_iter") for iterator in split_by_loader(trainer, iterators)]
