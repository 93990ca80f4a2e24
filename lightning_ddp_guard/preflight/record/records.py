"""What a process is asked to do, and the plain values that it hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lightning_ddp_guard.preflight.record.observations import (
    ActivationSample,
    CollectiveCall,
    JobFacts,
    LogCall,
    Passes,
)

VALIDATION_BATCHES = 4  # for each rank and loader

TensorKeys = dict[str, str]  # tensor name -> key in the store
# Of the validation samples in one process: as its own loader has them, as the ranks got them, or that in reverse.
Order = Literal["own", "ranks", "backwards"]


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
class OptimizerStep:
    """One optimizer step."""

    batch: int
    optimizer: int
    gradients: TensorKeys  # as the backward pass left them
    given: TensorKeys  # as the optimizer got them, after hooks and clipping
    activations: list[ActivationSample]
    buffers: TensorKeys  # as they were before the step's first batch
    draws: str  # the state of the shared random stream; empty while nothing was drawn from it
    passes: Passes


@dataclass(frozen=True)
class OptimizerSnapshot:
    """Keys in the store."""

    settings: str  # of all groups
    state: dict[tuple[str, str], str]  # by parameter and entry


@dataclass
class ProcessRecord:
    """All that one process saw."""

    steps: list[OptimizerStep] = field(default_factory=list)
    weights: dict[str, TensorKeys] = field(default_factory=dict)  # by the point at which they were taken
    optimizers: dict[str, list[OptimizerSnapshot]] = field(default_factory=dict)  # likewise
    loaders: list[LoaderLog] = field(default_factory=list)
    accumulation: list[int] = field(default_factory=list)  # for each batch
    metrics: dict[str, float] = field(default_factory=dict)
    log_calls: dict[str, LogCall] = field(default_factory=dict)  # by the name that was passed
    validation_collectives: list[CollectiveCall] = field(default_factory=list)
    validation_draws: str = ""
    unshared_draws: set[str] = field(default_factory=set)  # "training", "validation"
    epsilon: float = 0.0  # of the coarsest dtype in use
    loss_epsilon: float = 0.0
    job: JobFacts = field(default_factory=JobFacts)
    inconclusive_reasons: list[str] = field(default_factory=list)  # why a difference would not prove a fault
    switched_off: set[str] = field(default_factory=set)  # of what the script asked for, such as "autocast"
    notes: list[str] = field(default_factory=list)
    called_all_gather: bool = False
    concatenated: bool = False  # whole batches were joined along a dimension that nothing vouches for
    reordered: bool = False  # rank 0's batch is not the leading corner of the joined one
    order_is_guessed: bool = False  # its own loader does not tell where the ranks' validation samples belong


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
    validation_order: Order = "own"
    shrink_gradients: bool = False  # until no clipping acts on them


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
