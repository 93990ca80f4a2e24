"""What a process is asked to do, and the plain values that it hands back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from lightning_ddp_guard.checks.sampling.judges.peers import PeerInput
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.topology import Team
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
Moment = Literal["in a pass", "after training", "after an evaluation"]  # at which a number is printed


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
    key: tuple[Line | None, int] | None = None  # in a plain loop, the line that began its one pass, and which time


class DrawSite(NamedTuple):
    line: Line | None
    operation: str
    with_gradients: bool


class Draw(NamedTuple):
    site: DrawSite
    step: int
    key: str  # in the store
    shape: tuple[int, ...]
    bounds: str  # its arguments that are plain numbers


class PrintedAt(NamedTuple):
    line: Line
    words: str  # without numbers and spaces
    time: int
    place: int


class PrintedNumber(NamedTuple):
    value: float
    unit: float  # of its last digit; 0 for a whole number
    label: str  # the word before it
    moment: Moment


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
    draws: list[Draw] = field(default_factory=list)
    joined_draws: dict[DrawSite, int] = field(default_factory=dict)  # with the dimension of their samples
    unjoined_draws: set[DrawSite] = field(default_factory=set)
    printed: dict[PrintedAt, PrintedNumber] = field(default_factory=dict)
    has_trainer: bool = False
    peers: Team = ()  # the ranks that share its batch
    peer_input: PeerInput | None = None  # the first that was taken to be the same on them
    step_count: int = 0  # for a replay, which is not given the steps
    # In a plain loop:
    fetched: list[int] = field(default_factory=list)  # batches, up to each step
    inputs: list[list[float]] = field(default_factory=list)  # for each step, the sorted sums of the model's samples
    lengths: dict[tuple[Line | None, int | None], int] = field(default_factory=dict)  # by a loader's line and size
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
    validation_batches: int = VALIDATION_BATCHES
    sync_batchnorm: bool = False
    keep_precision: bool = False
    with_process_group: bool = False  # for scripts that need a process group
    measure_noise: bool = False
    split_validation: bool = False  # the ranks' batches one by one instead of joined
    validation_order: Order = "own"
    shrink_gradients: bool = False  # until no clipping acts on them
    cuts_loaders: bool = True
    split_training: bool = False  # the ranks' batches one by one, for a loop that accumulates more in one process
    shared_draws: frozenset[DrawSite] = frozenset()  # equal on all ranks
    uniform_draws: Mapping[DrawSite, int] = field(default_factory=dict)  # equal for all samples, along this dimension
    enlarged_draws: frozenset[DrawSite] = frozenset()  # they pick the samples, so one process gets all ranks' at once
    only_rank: int | None = None  # one process gets that rank's batches alone
    only_in_evaluation: bool = False
    other_weights: bool = False  # to tell which printed numbers come from the model


@dataclass(frozen=True)
class Seat:
    """One process's place in a run."""

    accelerator: str
    threads: int
    rank: int
    world_size: int
    has_group: bool
    keep_precision: bool
    folder: Path  # the run's own
    store: Path  # shared by all runs

    def file(self, suffix: str) -> Path:
        return self.folder / f"rank{self.rank}.{suffix}"


@dataclass(frozen=True)
class ProcessSpec(Seat):
    run: RunSpec
