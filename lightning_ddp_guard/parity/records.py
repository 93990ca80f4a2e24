"""What a check is asked to do, and the plain values that its processes hand back."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

ACCELERATORS = ("cpu", "gpu", "cuda")
VALIDATION_BATCHES = 4  # for each rank and loader

Manifest = dict[str, str]  # tensor name -> key in the store


class CouldNotRun(RuntimeError):
    """The check has no verdict: its input is wrong, or the script failed or hung."""


class NotComparable(Exception):
    """The runs cannot be compared fairly. The message gives the reason and what to change."""


@dataclass(frozen=True)
class Job:
    target: str | Callable[..., object]
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.target, str) and not self.is_module and not os.path.isfile(self.target):
            problem = "is a folder; for a package use -m" if os.path.isdir(self.target) else "does not exist"
            raise CouldNotRun(f"the script {self.target!r} {problem}.")


@dataclass(frozen=True)
class Settings:
    ranks: int = 2
    steps: int = 3
    accelerator: str = "cpu"
    timeout: float = 600.0
    accept_batchnorm: bool = False
    ignore_metrics: tuple[str, ...] = ()
    threads: int = 1  # shared by the processes of one run
    may_fork: bool = True

    def __post_init__(self) -> None:
        for name, value, least in (("ranks", self.ranks, 2), ("steps", self.steps, 1)):
            if type(value) is not int or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if self.accelerator not in ACCELERATORS:
            raise ValueError(f"accelerator must be one of {ACCELERATORS}, not {self.accelerator!r}.")
        if self.accelerator != "cpu" and (found := torch.cuda.device_count()) < self.ranks:
            raise ValueError(f"{self.ranks} ranks need {self.ranks} GPUs, and this machine has {found}.")


@dataclass(frozen=True)
class Batch:
    """Keys in the store. `samples` is None where the loader makes whole batches by itself."""

    samples: str | None
    collated: str | None
    size: int


@dataclass
class LoaderLog:
    length: int | None
    validates: bool = False
    passes: list[list[Batch]] = field(default_factory=list)  # one for each iter()


@dataclass(frozen=True)
class Probe:
    """The leading corner of a module's input or output. `corner` is None where there is no plain tensor."""

    module: str
    is_output: bool
    shape: tuple[int, ...]
    corner: torch.Tensor | None
    kind: str  # "loss", "batchnorm" (unsynchronised, in training mode) or ""


@dataclass(frozen=True)
class Step:
    """One optimizer step."""

    batch: int
    optimizer: int
    gradients: Manifest
    losses: list[float]
    probes: list[Probe]
    buffers: Manifest  # as they were before the step's first batch
    draws: str  # the state of the shared random stream; empty while nothing was drawn from it


@dataclass
class Trace:
    """All that one process saw."""

    steps: list[Step] = field(default_factory=list)
    weights: dict[str, Manifest] = field(default_factory=dict)  # by the point at which they were taken
    loaders: list[LoaderLog] = field(default_factory=list)
    accumulation: list[int] = field(default_factory=list)  # for each batch
    metrics: dict[str, float] = field(default_factory=dict)
    validation_draws: str = ""
    private_draws: set[str] = field(default_factory=set)  # "training", "validation"
    epsilon: float = 0.0  # of the coarsest dtype in use
    loss_epsilon: float = 0.0
    replaced_layers: list[str] = field(default_factory=list)  # sync_batchnorm=True dropped their forward
    doubts: list[str] = field(default_factory=list)  # why a difference would not prove a fault
    notes: list[str] = field(default_factory=list)
    called_all_gather: bool = False
    concatenated: bool = False  # whole batches were joined along a dimension that nothing vouches for
    reordered: bool = False  # rank 0's batch is not the leading corner of the joined one


@dataclass(frozen=True)
class Plan:
    """One run of the script: on the ranks, or in one process that replays `recorded`."""

    steps: int
    recorded: tuple[Trace, ...] = ()
    validate: bool = True
    sync_batchnorm: bool = False
    group_of_one: bool = False  # for scripts that need a process group
    measure_noise: bool = False
    split_validation: bool = False  # the ranks' batches one by one instead of joined


@dataclass(frozen=True)
class Seat:
    """One process's place in a run."""

    settings: Settings
    plan: Plan
    rank: int
    world_size: int
    folder: Path  # the run's own
    store: Path  # shared by all runs

    def file(self, suffix: str) -> Path:
        return self.folder / f"rank{self.rank}.{suffix}"


@dataclass(frozen=True)
class Failure:
    summary: str  # holds no text of the exception, which may quote samples
    details: str = ""
    not_comparable: bool = False
