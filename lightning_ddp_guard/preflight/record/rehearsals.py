"""What a cut-short run of the whole job under the guard is asked to do, and the plain values that it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.preflight.record.failure import Failure
from lightning_ddp_guard.preflight.record.records import Seat
from lightning_ddp_guard.report.document import Report

Kind = Literal["trained", "like the weights", "generator", "other"]


class Held(NamedTuple):
    """One value of a job's state."""

    digest: str  # in the unbroken run, also its key in the store
    kind: Kind = "other"
    shown: str = ""
    can_be_put_back: bool = False


@dataclass
class Continuation:
    """The first steps after a checkpoint, on one rank."""

    checkpoint: str = ""
    order: dict[int, str] = field(default_factory=dict)  # by loader, a digest of which samples come first
    before: dict[str, Held] = field(default_factory=dict)
    after: dict[str, Held] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    streams: dict[str, str] = field(default_factory=dict)  # keys in the store, by point
    batches: list[str] = field(default_factory=list)  # likewise
    lines: dict[str, Line | None] = field(default_factory=dict)
    draws: bool = False  # the step draws from the global random streams
    replays_an_epoch: bool = False  # as Lightning does where workers draw before it sets the epoch
    on_plateau: bool = False


@dataclass(frozen=True)
class Rehearsal:
    options: Mapping[str, object]  # of the guard
    reference: Reference | None = None
    keep_precision: bool = False
    cuts_loaders: bool = True
    only_the_rates: bool = False  # it ends once those and the batch size are known
    unbroken: Sequence[Continuation] = ()  # by rank; then it resumes from their checkpoint
    put_back: frozenset[str] = frozenset()  # names of state that it takes from them


@dataclass(frozen=True)
class RehearsalSpec(Seat):
    rehearsal: Rehearsal


class Judged(NamedTuple):
    """What a judge was given, which can be judged again for another number of ranks."""

    first: Sequence[Record]
    last: Sequence[Record]
    settings: Settings | None  # None where they hold the user's code


@dataclass
class Rehearsed:
    rank: int
    failure: Failure | None = None
    ignored: Sequence[str] = ()  # by the script's own options
    matched: frozenset[str] = frozenset()  # of the entries that are ignored
    report: Report | None = None
    judged: dict[str, Judged] = field(default_factory=dict)  # by the name of the record's class
    rates_at: Line | None = None
    declared_ranks: int | None = None
    ranks_a_batch: int = 1  # more under tensor parallelism
    steps: int = 0
    epochs: int = 0
    epochs_are_made_up: bool = False  # the real job may never get to the end of its data
    is_slow: bool = False
    hung: bool = False
    has_trainer: bool = False
    continuation: Continuation | None = None
