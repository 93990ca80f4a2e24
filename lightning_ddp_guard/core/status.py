"""Where a rank is: what its main thread notes as it goes, and what its watchdog tells the other ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Frozen

BRIEF_SECONDS = 3.0


class Wait(str, Enum):
    """How long a rank waits for the others in a round. If they do not come, the round is judged later."""

    IN_PASSING = "in passing"  # where the others need not come at all
    BRIEFLY = "briefly"
    WHILE_THEY_WORK = "while they work"  # a rank that makes progress is not waiting for this one
    AS_THE_JOB_WOULD = "as the job would"  # the job's own collective comes next


class EpochPlace(NamedTuple):
    epoch: int = 0
    batches: int = 0  # training batches begun in this stage
    end: str = ""  # why this one is the epoch's last: "data", "ended", or one of `STOPS`


# In a plain loop, whose ranks need not end their epochs together: the loader is used up, or the script is done.
RAN_OUT, LEFT = "ran out", "left"
STOPS = ("should_stop", "-1", "fit")  # the user's code ended the epoch in one of two ways, or the fit after it


class Clue(Frozen):
    """What a rank that waits in a round has found, for the case that the others cannot come."""

    names: Sequence[str] = ()
    count: int = 0  # of all such names
    detail: str = ""
    line: Line | None = None


@dataclass
class Progress:
    """The engine writes it; observers and the watchdog read it. Fields that must agree are one tuple."""

    stage: str
    tick: int = 0  # any change is progress
    place: str = "setup"
    batch: int = -1  # within the training epoch or the evaluation
    count: int = 0  # training batches begun in this stage
    training: EpochPlace = field(default_factory=EpochPlace)
    backwards: tuple[int, int] = (0, 0)  # that count, and the synced backward passes begun in its batch
    round: tuple[str, Wait] = ("", Wait.BRIEFLY)  # the one that this rank waits in
    clue: Clue = field(default_factory=Clue)
    ending: str = ""  # "broken" after a failed collective, "raised" or "finished"
    epoch_audited: bool = True  # of many very short ones, only some are
    evaluation_audited: bool = True
    watching: bool = False  # this batch is audited, or leads up to an audit
    batch_sizes: Sequence[int] = ()  # one for each training loader, as of the latest watched batch
    collective_lines: set[Line] = field(default_factory=set)  # that have issued one in this stage
    fatal: Sequence[Finding] = ()  # the watchdog writes this one


class PendingCollective(Frozen):
    """`group` and `operation` are empty where they are not known."""

    group: str
    operation: str
    shapes: str = ""


class IssuedCollective(NamedTuple):
    number: int  # its place among all collectives of its group
    operation: str
    shapes: str  # empty where they may differ between ranks
    line: Line | None


class Whereabouts(Frozen):
    """What is known of a main thread that stands still."""

    collective: PendingCollective | None = None  # the one that it is blocked in
    line: Line | None = None
    between_batches: bool = False
    in_backward: bool = False
    in_logging: bool = False
    debugger: bool = False
    # By group, the latest collectives that Python code issued. DDP's own fill the gaps between their numbers.
    issued: Mapping[str, Sequence[IssuedCollective]] = field(default_factory=dict)


class RaisedError(Frozen):
    rank: int
    type: str
    message: str
    where: str
    traceback: str
    is_exit: bool
    time: float

    def describe(self) -> str:
        return f"rank {self.rank} raised {self.type} at {self.where}: {self.message}"


class Notice(Frozen):
    """From rank 0's watchdog to the others."""

    findings: Sequence[Finding] = ()
    fatal: Sequence[Finding] = ()
    raised: RaisedError | None = None
    raised_alone: bool = False
    rank_lost: bool = False
    checks_off: bool = False


class RankStatus(Frozen):
    stage: str = ""  # empty for a rank that was never heard from
    team: str = ""  # of the ranks that must keep in step with it
    place: str = ""
    batch: int = -1
    training: EpochPlace = EpochPlace()
    backwards: tuple[int, int] = (0, 0)
    round: str = ""
    wait: Wait = Wait.BRIEFLY
    clue: Clue = Clue()
    ending: str = ""
    enqueued: Mapping[str, int] = field(default_factory=dict)  # collectives, by group
    idle: float = 0.0  # seconds since a hook ran, or a collective began or finished
    whereabouts: Whereabouts = Whereabouts()
    error: RaisedError | None = None
    terminating: bool = False  # it got SIGTERM
    gone: bool = False  # it will not use the store again
    checks_off: str = ""  # why the guard has stopped on this rank
    dead_neighbours: Sequence[int] = ()  # ranks on its machine whose processes have vanished
    beat: int = 0
    process: tuple[str, int] = ("", 0)  # its machine, and its id there
    run: str = ""  # rank 0's keeps this stage's keys apart from any older ones
    notices: Sequence[Notice] = ()
    # Added by the reader:
    silent: float = 0.0  # seconds since the last beat
    state: str = ""  # "dead", "stopped" or "traced", where that can be seen

    @property
    def standstill(self) -> float:
        return self.idle + self.silent

    @property
    def waits(self) -> bool:
        """Whether this rank is seen to be unable to go on until another one does."""
        # A brief round lasts longer only where the store does not answer.
        in_round = bool(self.round) and (self.wait is Wait.AS_THE_JOB_WOULD or self.idle > 1.5 * BRIEF_SECONDS)
        return self.ending == "broken" or in_round or bool(self.whereabouts.collective) or self.whereabouts.in_backward


def awaited_ranks(statuses: Mapping[int, RankStatus]) -> dict[int, set[int]]:
    """For each rank, those that have yet to come to a collective which it has issued, in any group."""
    counts: dict[str, dict[int, int]] = {}
    for rank, status in statuses.items():
        for group, count in status.enqueued.items():
            counts.setdefault(group, {})[rank] = count
    awaited: dict[int, set[int]] = {}
    for by_rank in counts.values():
        fewest = min(by_rank.values())
        behind = {rank for rank, count in by_rank.items() if count == fewest}
        for rank in by_rank.keys() - behind:
            awaited.setdefault(rank, set()).update(behind)
    return awaited


def waiting_ranks(statuses: Mapping[int, RankStatus]) -> set[int]:
    """Of ranks that stand still. One that has enqueued more collectives than another waits, wherever its host is."""
    fewest: dict[str, int] = {}
    for status in statuses.values():
        for group, count in status.enqueued.items():
            fewest[group] = min(count, fewest.get(group, count))
    return {
        rank
        for rank, status in statuses.items()
        if status.waits or any(count > fewest[group] for group, count in status.enqueued.items())
    }
