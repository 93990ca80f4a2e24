"""`Observer`: turns one rank's events into frozen records. It judges nothing and changes nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from lightning_ddp_guard.core.events import Event, Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.job import Controls, Job, Part, team_of
from lightning_ddp_guard.core.judge import Settings, StatusJudge
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Frozen, Memo, Message, Record
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.status import Progress, Wait
from lightning_ddp_guard.core.topology import Among, Team, key_of
from lightning_ddp_guard.engine.bus import EventBus, Heard
from lightning_ddp_guard.taps.tap import Taps

ALL_STAGES = ("fit", "validate", "test", "predict")
STAGES_WITH_METRICS = ("fit", "validate", "test")


class Announcement(Frozen):
    """What a repair did or declined. It stands even if it comes from one rank alone."""

    finding: Finding | None = None
    declined: tuple[str, str] | None = None  # a rule, and the reason


class Context(Frozen):
    """What the engine gives to one observer or repair."""

    job: Job
    progress: Progress
    settings: Settings
    bus: EventBus
    taps: Taps
    meet: Callable[[str, Team, Sequence[Record], Wait], bool]
    controls: Controls  # for repairs alone
    announcements: list[Announcement]


class Participant:
    """What observers and repairs share. An exception in one ends its rules on all ranks, and never the job."""

    rules: ClassVar[tuple[type[Rule], ...]]
    stages: ClassVar[tuple[str, ...]] = ("fit",)
    runs_alone: ClassVar[bool] = False  # on one process too
    among: ClassVar[Among] = "all"  # whom this rank is compared with
    needs_replicas: ClassVar[bool] = False  # it ends where ranks turn out to drift apart by design
    reads_weights: ClassVar[bool] = False
    concerns: ClassVar[Part | None] = None  # where its findings lie, unless `locate` knows better

    def __init__(self, context: Context) -> None:
        self._context = context
        self.job, self.progress, self.settings = context.job, context.progress, context.settings
        self.team = team_of(self.job, self.among)
        self.rank, self.world_size = self.team.index(self.job.topology.rank), len(self.team)  # within the team
        self.taps = context.taps  # come off when the stage ends, however it ends
        self.batch_taps = context.taps.nested()  # come off when the watched batch ends

    def listen(self, kind: type[Heard], handler: Callable[[Heard], None], taps: Taps | None = None) -> None:
        """Until `taps` come off; by default, for the stage."""
        self._context.bus.listen(kind, handler, taps or self.taps)

    def publish(self, event: Event) -> bool:
        """Between the observers and repairs of one family, on this rank. Returns whether anyone listens."""
        self._context.bus.publish(event)
        return self._context.bus.is_heard(type(event))

    def observe(self, point: Point) -> Iterable[Record]:
        """This rank's records at an audit."""
        return ()

    def hear(self, message: Message | Memo) -> Iterable[Record] | None:
        """What a judge sent. For a `Question`, give the records that answer it."""
        return None

    def observe_by_team(self, point: Point) -> Iterable[tuple[Team, Record]]:
        """For one that belongs to several teams, in place of `observe`."""
        return ((self.team, record) for record in self.observe(point))

    def hear_in(self, team: str, message: Message | Memo) -> Iterable[Record] | None:
        """Likewise. It is offered what was sent to any team."""
        return self.hear(message) if team == key_of(self.team) else None

    def locate(self, finding: Finding) -> Line | None:
        """The user's line for a new finding that its judge gave none. On rank 0, perhaps on the watchdog's thread."""
        return self.job.line_of(self.concerns) if self.concerns else None

    def meet(self, point: str, *records: Record, wait: Wait = Wait.BRIEFLY) -> bool:
        """A round of its own, outside the audits. False where the ranks did not come together."""
        return self._context.meet(point, self.team, records, wait)

    def follows_evaluations(self, point: Point) -> bool:
        """A plain loop may evaluate on one rank alone, so its ranks compare evaluations at their next epoch's end."""
        return point is Point.EVALUATION_END if self.job.trainer else point in (Point.EPOCH_END, Point.FIT_END)

    @property
    def in_audited_pass(self) -> bool:
        """Whether the training epoch or the evaluation that is running ends in an audit."""
        return self.progress.epoch_audited if self.job.phase == "training" else self.progress.evaluation_audited

    @property
    def in_short_batch(self) -> bool:
        """Whether this is the last of several training batches, which may have fewer samples."""
        return self.job.is_last_batch and self.progress.batch > 0


class Observer(Participant):
    """Made once a stage, before `Point.SETUP`."""

    no_evidence: ClassVar[str] = "nothing in this run gave it evidence"
    status_judges: ClassVar[tuple[StatusJudge, ...]] = ()  # for faults that keep the ranks from meeting
