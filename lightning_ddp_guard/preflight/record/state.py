"""All that a Trainer's job keeps between batches, by name: tensors, counters and the like, wherever it holds them."""

import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler
from torchmetrics import Metric, MetricCollection

from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, namespace_of
from lightning_ddp_guard.taps import stack

MAX_ENTRIES = 1000  # of one container
_MAX_DEPTH = 4
GENERATORS = (torch._C.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = (int, float, str, type(None), Tensor, np.ndarray, np.generic, *GENERATORS)
_MODULES_OWN = set(vars(nn.Module()))


class Slot(NamedTuple):
    value: object
    holder: MutableMapping[str, object]
    key: str


def _is_plain(value: object, depth: int = 0) -> bool:
    if isinstance(value, list | tuple | deque | set | dict) and depth < _MAX_DEPTH:
        parts = value.values() if isinstance(value, dict) else value
        return len(value) <= MAX_ENTRIES and all(_is_plain(part, depth + 1) for part in parts)
    return isinstance(value, _PLAIN)


def _is_the_users(value: object) -> bool:
    module = sys.modules.get(type(value).__module__)
    return hasattr(value, "__dict__") and stack.is_users(
        type(value).__module__, getattr(module, "__file__", None) or ""
    )


class _Walk:
    def __init__(self, left_out: set[str]) -> None:
        self._left_out = left_out
        self._seen: set[int] = set()

    def of(self, owner: object, prefix: str, depth: int = 0) -> Iterator[tuple[str, Slot]]:
        if (
            id(owner) in self._seen
            or depth > _MAX_DEPTH
            or isinstance(owner, Metric | MetricCollection | Dataset | Sampler)
        ):
            return
        self._seen.add(id(owner))
        if isinstance(owner, nn.Module):
            for holder in (owner._parameters, owner._buffers):
                yield from self._entries(holder, prefix, depth)  # type: ignore[arg-type]
            for name, child in owner.named_children():
                yield from self.of(child, f"{prefix}{name}.", depth)
        if isinstance(owner, list | tuple):
            for index, part in enumerate(owner[:16]):
                yield from self.of(part, f"{prefix}{index}.", depth + 1)
        elif isinstance(owner, dict):
            yield from self._entries(owner, prefix, depth)
        elif _is_the_users(owner) and not isinstance(owner, type | partial):
            yield from self._entries(vars(owner), prefix, depth)

    def _entries(self, holder: MutableMapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, Slot]]:
        for key, value in itertools.islice(list(holder.items()), MAX_ENTRIES):
            if key in self._left_out:
                continue
            is_a_state_dict = isinstance(value, dict) and value and all(isinstance(v, Tensor) for v in value.values())
            if _is_plain(value) and not is_a_state_dict:
                yield f"{prefix}{key}", Slot(value, holder, key)
            else:
                yield from self.of(value, f"{prefix}{key}.", depth + 1)


def slots(trainer: Trainer) -> dict[str, Slot]:
    """The module's first, then its callbacks' and its data module's, and the numbers in the module's own file."""
    namespace, model = namespace_of(trainer), trainer.lightning_module
    blank: list[Callable[[], object]] = [namespace.LightningModule, namespace.LightningDataModule]
    walk = _Walk({name for make in blank for name in vars(make())} | _MODULES_OWN | {"trainer", "log", "log_dict"})
    found = dict(walk.of(model, ""))
    for helper in (*internals.callbacks_of(trainer), getattr(trainer, "datamodule", None)):
        found |= walk.of(helper, f"{type(helper).__name__}.")
    names = getattr(type(model).training_step, "__globals__", {})
    return found | {key: Slot(value, names, key) for key, value in names.items() if type(value) in (int, float)}
