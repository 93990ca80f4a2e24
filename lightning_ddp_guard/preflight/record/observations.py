"""What a process notes about the job's own code, so that a difference can be given a cause and a place."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from lightning_ddp_guard.core.job import Backward
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.wording import Wording


@dataclass(frozen=True)
class ActivationSample:
    """A little of a module's input or output. `corner` is None where there is no plain tensor."""

    module: str
    is_output: bool
    shape: tuple[int, ...]
    corner: torch.Tensor | None  # the leading one
    kind: str  # "loss", "batchnorm" (unsynchronised, in training mode) or ""
    rows: dict[int, torch.Tensor] = field(default_factory=dict)  # by dimension: a few sums for each of its entries
    first_positions: dict[int, torch.Tensor] = field(default_factory=dict)  # likewise, for padded sequences
    norm: float = 0.0
    line: Line | None = None


@dataclass(frozen=True)
class Reduction:
    """A tensor that was reduced to one number on its way into the loss."""

    line: Line | None
    kind: Literal["mean", "sum", "other"]
    value: float
    total: float  # of a mean, before it was divided; otherwise the value
    magnitude: float  # the total without signs, to which rounding is proportional
    slope: float = 0.0  # of the loss by the value
    linear: bool = False  # on its way it is only scaled and added

    @property
    def count(self) -> float:
        return self.total / self.value if self.total and self.value else 0.0

    @property
    def weight(self) -> float:
        """Of one target in the loss."""
        return self.slope / self.count if self.count else 0.0


@dataclass(frozen=True)
class CollectiveCall:
    """A gather or a sum over ranks that the job's own code asked for."""

    operation: str
    line: Line
    route: Literal["block", "function", "plain"]  # one of this package, an autograd Function, or neither
    of_floats: bool = True
    requires_grad: bool = False
    modules: tuple[str, ...] = ()  # that were running


@dataclass
class Passes:
    """The forward and backward passes of one optimizer step."""

    losses: list[float] = field(default_factory=list)
    reductions: list[list[Reduction]] = field(default_factory=list)  # for each loss
    collectives: list[CollectiveCall] = field(default_factory=list)  # ahead of the last backward pass
    later_collectives: list[CollectiveCall] = field(default_factory=list)  # between that and the update
    backward_communicates: bool = False  # besides DDP's own averaging
    last_backward: Backward = "synced"
    last_backward_line: Line | None = None


@dataclass(frozen=True)
class LogCall:
    """How a key was logged."""

    line: Line | None = None
    synced: bool = False  # sync_dist, or an object's sync_on_compute
    rank_zero_only: bool = False
    own_group: bool = False
    sums: bool = False
    is_object: bool = False


@dataclass
class JobFacts:
    """How the job is set up, and where."""

    outside_reducer: list[str] = field(default_factory=list)  # trained, but unknown to DDP
    words: Wording = field(default_factory=Wording)
    manual_optimization: bool = False
    has_comm_hook: bool = False
    static_graph: bool = False
    asks_for_sync_batchnorm: bool = False
    batchnorms_with_own_forward: list[str] = field(default_factory=list)
    training_step: Line | None = None
    reads_world_size: Line | None = None
    edits_gradients: Line | None = None
    lines: dict[str, Line | None] = field(default_factory=dict)  # where a few layers and tensors are made or changed
