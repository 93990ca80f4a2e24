"""The global random generators: reading them, swapping them, and seeing whether loader workers draw."""

import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

_UNKNOWN, _NO_DRAWS = 0, 1  # no digest has these values

States = list[Any]  # each generator has a type of its own


def _device_module(device: torch.device) -> ModuleType | None:
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "get_rng_state") else None


def states(device: torch.device) -> States:
    """A device's generator keeps its state on the host, so this does not synchronise."""
    module = _device_module(device)
    on_device = [module.get_rng_state(device)] if module else []
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_device]


def restore(saved: States, device: torch.device) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    torch.set_rng_state(saved[2])
    if module := _device_module(device):
        module.set_rng_state(saved[3], device)


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if module := _device_module(device):
        module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


def digests(device: torch.device) -> list[int]:
    python, numpy, *tensors = states(device)
    raw = [
        numpy[1].tobytes() + bytes(str(numpy[2]), "ascii"),
        *(state.numpy().tobytes() for state in tensors),
    ]
    return [hash(python[1]) & 0xFFFFFFFF | 2, *(xxhash.xxh32_intdigest(state) | 2 for state in raw)]


def drawn_from(before: list[int], after: list[int]) -> list[int | None]:
    """For each generator, its state before if it was drawn from."""
    return [start if start != end else None for start, end in zip(before, after)]


class OtherStream:
    """`with stream:` draws from a second set of states, which goes on where it last stopped."""

    def __init__(self, saved: States, device: torch.device) -> None:
        self._other, self._device, self._depth = saved, device, 0

    @classmethod
    def seeded(cls, seed: int, device: torch.device) -> "OtherStream":
        stream = cls(states(device), device)
        with stream:
            seed_all(seed, device)
        return stream

    def _swap(self) -> None:
        other, self._other = self._other, states(self._device)
        restore(other, self._device)

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._swap()


class WatchedCollate:
    """Wraps a collate function. Worker 0 notes which generators moved between its first two batches."""

    def __init__(self, collate: Callable[..., object]) -> None:
        self._collate = collate
        self._first: list[int] | None = None
        self._calls = 0
        self._drawn = torch.full((3,), _UNKNOWN).share_memory_()

    def drawn(self) -> list[int | None] | None:
        """As `drawn_from` gives it; None until the worker has made two batches."""
        found = self._drawn.tolist()
        return None if _UNKNOWN in found else [None if state == _NO_DRAWS else state for state in found]

    def __call__(self, samples: object) -> object:
        self._calls += 1
        if self._calls <= 2 and (worker := get_worker_info()) and worker.id == 0:
            now = digests(torch.device("cpu"))
            if self._first is not None:
                self._drawn.copy_(torch.tensor([state or _NO_DRAWS for state in drawn_from(self._first, now)]))
            self._first = now
        return self._collate(samples)
