"""What a process is asked to do, and the plain values that it hands back."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

VALIDATION_BATCHES = 4  # for each rank and loader

TensorKeys = dict[str, str]  # tensor name -> key in the store


class NotComparable(Exception):
    """The runs cannot be compared fairly. The message gives the reason and what to change."""


@dataclass(frozen=True)
class RecordedBatch:
    """Keys in the store. `samples` is None where the loader makes whole batches by itself."""

    samples: str | None
    collated: str | None
    size: int


@dataclass
class LoaderLog:
    length: int | None
    validates: bool = False
    passes: list[list[RecordedBatch]] = field(default_factory=list)  # one for each iter()


@dataclass(frozen=True)
class ActivationSample:
    """The leading corner of a module's input or output. `corner` is None where there is no plain tensor."""

    module: str
    is_output: bool
    shape: tuple[int, ...]
    corner: torch.Tensor | None
    kind: str  # "loss", "batchnorm" (unsynchronised, in training mode) or ""


@dataclass(frozen=True)
class OptimizerStep:
    """One optimizer step."""

    batch: int
    optimizer: int
    gradients: TensorKeys
    losses: list[float]
    activations: list[ActivationSample]
    buffers: TensorKeys  # as they were before the step's first batch
    draws: str  # the state of the shared random stream; empty while nothing was drawn from it


@dataclass
class ProcessRecord:
    """All that one process saw."""

    steps: list[OptimizerStep] = field(default_factory=list)
    weights: dict[str, TensorKeys] = field(default_factory=dict)  # by the point at which they were taken
    loaders: list[LoaderLog] = field(default_factory=list)
    accumulation: list[int] = field(default_factory=list)  # for each batch
    metrics: dict[str, float] = field(default_factory=dict)
    validation_draws: str = ""
    unshared_draws: set[str] = field(default_factory=set)  # "training", "validation"
    epsilon: float = 0.0  # of the coarsest dtype in use
    loss_epsilon: float = 0.0
    replaced_layers: list[str] = field(default_factory=list)  # sync_batchnorm=True dropped their forward
    inconclusive_reasons: list[str] = field(default_factory=list)  # why a difference would not prove a fault
    switched_off: set[str] = field(default_factory=set)  # of what the script asked for, such as "autocast"
    notes: list[str] = field(default_factory=list)
    called_all_gather: bool = False
    concatenated: bool = False  # whole batches were joined along a dimension that nothing vouches for
    reordered: bool = False  # rank 0's batch is not the leading corner of the joined one


@dataclass(frozen=True)
class RunSpec:
    """One run of the script: on the ranks, or in one process that replays `recorded`."""

    steps: int
    recorded: tuple[ProcessRecord, ...] = ()
    validate: bool = True
    sync_batchnorm: bool = False
    keep_precision: bool = False
    with_process_group: bool = False  # for scripts that need a process group
    measure_noise: bool = False
    split_validation: bool = False  # the ranks' batches one by one instead of joined


@dataclass(frozen=True)
class ProcessSpec:
    """One process's place in a run."""

    run: RunSpec
    accelerator: str
    threads: int
    rank: int
    world_size: int
    folder: Path  # the run's own
    store: Path  # shared by all runs

    def file(self, suffix: str) -> Path:
        return self.folder / f"rank{self.rank}.{suffix}"
