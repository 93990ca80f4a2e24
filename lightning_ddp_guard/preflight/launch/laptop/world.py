"""A script that starts or counts its own ranks gets those of this run, and what it asked for is noted."""

import functools
import inspect
import math
import multiprocessing
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch.multiprocessing as mp
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard.frameworks import mesh_strategy
from lightning_ddp_guard.preflight.launch.laptop import shapes
from lightning_ddp_guard.preflight.launch.laptop.aliases import replace_everywhere
from lightning_ddp_guard.preflight.launch.laptop.devices import change_arguments
from lightning_ddp_guard.preflight.record import variables
from lightning_ddp_guard.preflight.record.records import Seat

MAX_WORKERS = 2  # enough to show what workers repeat


class World:
    def __init__(self, seat: Seat, follows_the_machine: Callable[[], bool]) -> None:
        self._seat, self._follows_the_machine = seat, follows_the_machine
        self.declared: int | None = None
        self._asked: set[int] = set()

    def declare(self, devices: object, nodes: object = 1) -> None:
        """As a Trainer or Fabric takes them."""
        count = _count(devices)
        if count and isinstance(nodes, int) and count * nodes > 1 and not self._follows_the_machine():
            self.declared = max(self.declared or 0, count * nodes)

    def shrink(self, asked: int, owners: Sequence[object] = ()) -> None:
        """To this run's size, wherever the script keeps the one that it asks for."""
        if asked > 0 and asked != self._seat.world_size:
            self.declare(asked)
            self._asked.add(asked)
            variables.rewrite(variables.WORLD_SIZE, asked, self._seat.world_size, owners)

    def fit_mesh(self, asked: Sequence[int]) -> tuple[int, ...]:
        fitted = shapes.fit(asked, self._seat.world_size)
        self.declare(math.prod(asked))
        if math.prod(asked) > self._seat.world_size > 1:
            self.shrink(math.prod(asked))
        for old, new in zip(asked, fitted):
            if old != new:
                variables.rewrite(variables.MESH_SIZE, old, new)
        return fitted

    def fit_strategy(self, asked: object, devices: object, nodes: object) -> object | None:
        """None for one that makes no mesh."""
        return mesh_strategy.refitted(
            asked, _count(devices) or self._seat.world_size, _count(nodes) or 1, self.fit_mesh
        )

    def _spawn(
        self, fn: Callable[..., object], args: Sequence[object] = (), nprocs: int = 1, *_: object, **__: object
    ) -> object:
        """Each rank runs the script from its top, and here becomes one of the processes."""
        names = list(inspect.signature(fn).parameters)[1:]
        named = dict(zip([*names, *range(len(args))], args))
        self.shrink(nprocs, [named, getattr(fn, "__globals__", {})])
        fn(self._seat.rank, *named.values())
        return SimpleNamespace(join=lambda *_, **__: True, pids=list)

    def _fit_a_sampler(self, given: dict[str, object]) -> None:
        if given.get("num_replicas") in self._asked:
            given.update(num_replicas=self._seat.world_size, rank=self._seat.rank if given.get("rank") else 0)

    def install(self) -> None:
        stay_with_fork = functools.wraps(multiprocessing.set_start_method)(lambda *_, **__: None)
        for module in (multiprocessing, mp):
            vars(module)["set_start_method"] = stay_with_fork
        replace_everywhere({mp.spawn: self._spawn, mp.start_processes: self._spawn})
        change_arguments(DistributedSampler, self._fit_a_sampler)
        change_arguments(DataLoader, _fit_a_loader)


def _count(devices: object) -> int:
    """0 where it is left to the machine."""
    if isinstance(devices, str):
        devices = devices.strip(", ").split(",") if "," in devices else int(devices) if devices.isdigit() else None
    return len(devices) if isinstance(devices, Sequence) else max(0, devices) if isinstance(devices, int) else 0


def _fit_a_loader(given: dict[str, object]) -> None:
    """A spawned worker would import the script again, without any of these patches."""
    if isinstance(workers := given.get("num_workers"), int):
        given["num_workers"] = min(workers, MAX_WORKERS)
    for name in given.keys() & {"pin_memory", "pin_memory_device", "multiprocessing_context"}:
        del given[name]
