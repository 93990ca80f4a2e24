"""What the user asks for. Imports no torch, as the command's parser reads the defaults here."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun

ACCELERATORS = ("cpu", "gpu", "cuda")
MAX_WORLD_SIZE = 100_000


@dataclass(frozen=True)
class UserScript:
    """A path, a module's name or a function, which trains a model."""

    target: str | Callable[..., object]
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.target, str) and not self.is_module and not os.path.isfile(self.target):
            problem = "is a folder; for a package use -m" if os.path.isdir(self.target) else "does not exist"
            raise CouldNotRun(f"the script {self.target!r} {problem}.")


@dataclass(frozen=True)
class ParityOptions:
    ranks: int = 2
    steps: int = 3
    accelerator: str = "cpu"
    timeout: float = 600.0
    accept_batchnorm: bool = False
    ignore_metrics: tuple[str, ...] = ()
    threads: int = 1  # shared by the processes of one run
    may_fork: bool = True
    keep_precision: bool = False

    def __post_init__(self) -> None:
        for name, value, least in (("ranks", self.ranks, 2), ("steps", self.steps, 1)):
            if type(value) is not int or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if self.accelerator not in ACCELERATORS:
            raise ValueError(f"accelerator must be one of {ACCELERATORS}, not {self.accelerator!r}.")
        if self.accelerator != "cpu":
            import torch

            if (found := torch.cuda.device_count()) < self.ranks:
                raise ValueError(f"{self.ranks} ranks need {self.ranks} GPUs, and this machine has {found}.")


@dataclass(frozen=True)
class CheckOptions:
    """What `check` takes beside parity's options."""

    world_size: int | None = None
    given: Mapping[str, object] = field(default_factory=dict)  # the guard's options, parsed
    reference: Reference | None = None
    may_shorten: bool = True  # the user has not said how many steps to compare

    def __post_init__(self) -> None:
        size = self.world_size
        if size is not None and (type(size) is not int or not 2 <= size <= MAX_WORLD_SIZE):
            raise ValueError(f"world_size must be a whole number from 2 to {MAX_WORLD_SIZE:,}, not {size!r}.")
