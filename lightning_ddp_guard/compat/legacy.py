"""Where Lightning 1.9, which lightning-bolts needs, keeps its loaders and their iterators."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_ddp_guard.compat.patches import Patches, private


def applies(trainer: Any) -> bool:
    return hasattr(trainer, "reset_train_dataloader")


def _paired(loaders: Any, parts: Any) -> list[Any]:
    """The entries of `parts` that stand where `loaders` has a loader."""
    if isinstance(loaders, Mapping):
        parts = [parts[key] for key in loaders if key in parts]  # a transfer hook may have taken some
        loaders = list(loaders.values())
    if isinstance(loaders, Sequence):
        return [leaf for loader, part in zip(loaders, parts) for leaf in _paired(loader, part)]
    return [parts]


def uncycled(value: Any, inner: str = "loader") -> Any:
    """Each of several training loaders is wrapped, to start again until the longest ends."""
    return private(value, inner) if type(value).__name__ == "CycleIterator" else value


def training_loaders(trainer: Any) -> list[Any]:
    if trainer.train_dataloader is None:
        return []
    return [uncycled(loader) for loader in split_by_loader(trainer, trainer.train_dataloader.loaders)]


def split_by_loader(trainer: Any, batch: Any) -> list[Any]:
    return _paired(private(trainer, "train_dataloader.loaders"), batch)


def live_iterators(trainer: Any) -> list[Any]:
    iterators = private(trainer, "train_dataloader._iterator._loader_iters")
    return [uncycled(iterator, "_loader_iter") for iterator in split_by_loader(trainer, iterators)]


def around_data_setup(trainer: Any, patches: Patches, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets a function of no arguments, as it does in later versions."""
    for name in ("reset_train_dataloader", "reset_val_dataloader"):
        patches.wrap(trainer, name, lambda original, *a, **k: wrapper(partial(original, *a, **k)))
