"""What a driver calls as its loop goes on. From these calls come the events, the audits and the rank's progress."""

from dataclasses import asdict

from torch import Tensor
from torch.optim import Optimizer

from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.core.job import Job, SavedState
from lightning_ddp_guard.core.status import EpochPlace, Progress, Wait
from lightning_ddp_guard.engine import lengths
from lightning_ddp_guard.engine.auditor import Auditor
from lightning_ddp_guard.engine.bus import EventBus
from lightning_ddp_guard.engine.roster import Roster
from lightning_ddp_guard.engine.summary import RunFacts
from lightning_ddp_guard.peers.group import Alone, Peers
from lightning_ddp_guard.report.live import LiveReport

STATE_FORMAT = 1
FIRST_PREDICTIONS = 8  # batches
_BATCH_FETCHED, _BATCH_STARTS = events.BatchFetched(), events.BatchStarts()
_BACKWARD_ENDS = events.BackwardEnds(False), events.BackwardEnds(True)


class Loop:
    def __init__(
        self,
        job: Job,
        progress: Progress,
        bus: EventBus,
        auditor: Auditor,
        roster: Roster,
        peers: Alone | Peers,
        report: LiveReport,
    ) -> None:
        self._job, self.progress, self._bus, self._auditor = job, progress, bus, auditor
        self._roster, self._peers, self._report = roster, peers, report
        self.has_run = False
        self._audit_due = self._repeating_audit = self._synced = False
        self._evaluation_batches = self._accumulation = 0
        self._checkpoint_audited_at = -1

    def move(self, place: str, batch: int | None = None) -> None:
        """Note progress, at a place where the rank can raise."""
        progress = self.progress
        progress.tick, progress.place = progress.tick + 1, place
        if batch is not None:
            progress.batch = batch
        if progress.fatal:
            raise DDPGuardError(progress.fatal)

    def model_wrapped(self) -> None:
        self._bus.publish(events.ModelWrapped())

    def training_starts(self) -> None:
        self.move("the start of training")
        self._bus.publish(events.TrainingStarts())

    def epoch_starts(self, new_loaders: bool) -> None:
        progress = self.progress
        progress.training = EpochPlace(self._job.epoch, progress.count)
        self.progress.epoch_audited = self._auditor.schedule.audits_pass("epoch", progress.count)
        self._bus.publish(events.EpochStarts(self.progress.epoch_audited))
        if new_loaders and self.progress.epoch_audited:
            self._auditor.audit(Point.DATA_READY)

    def batch_starts(self, batch: object, index: int) -> None:
        job, progress = self._job, self.progress
        self._bus.publish(_BATCH_FETCHED)
        last = job.ends_an_epoch(index)
        progress.count += 1
        progress.training = EpochPlace(progress.training.epoch, progress.count, "data" if last else "")
        progress.backwards = progress.count, 0
        self.move(job.words.step, index)
        self._bus.publish(_BATCH_STARTS)
        self._audit_due = False
        if progress.count + self._accumulation < self._auditor.schedule.due and index:
            return
        self._accumulation = (limits := job.limits).accumulation  # it changes between epochs at most
        until_step = 0 if last or not job.automatic_optimization else lengths.batches_until_step(limits, index)
        watched, self._audit_due = self._auditor.schedule.plan(progress.count, until_step)
        if watched:
            self._begin_watch(batch)

    def _begin_watch(self, batch: object) -> None:
        progress = self.progress
        self.end_watch()
        progress.watching, progress.batch_sizes = True, lengths.batch_sizes(self._job, batch)
        if progress.count == 1:
            self.has_run = True
            if self._job.trainer:  # another loop's accumulation is known only after a few steps
                self.describe_run()
            self._auditor.audit(Point.FIRST_BATCH, Wait.AS_THE_JOB_WOULD)
        self._bus.publish(events.WatchedBatchStarts(batch))

    def describe_run(self) -> None:
        report, world_size = self._report, self._job.topology.world_size
        facts = RunFacts.of(self._job, self.progress.batch_sizes)
        report.note("run", report.document.sections["run"] | asdict(facts))
        if world_size > 1:
            report.say(facts.opening_line(world_size))

    def backward_starts(self, loss: Tensor, synced: bool | None = None) -> None:
        synced = self._synced = self._job.syncs_gradients if synced is None else synced
        self._bus.publish(events.BackwardStarts(loss, synced))
        self.progress.backwards = self.progress.count, self.progress.backwards[1] + synced
        self.move("backward")

    def backward_ends(self, synced: bool | None = None) -> None:
        self.progress.place = "the end of backward"
        self._bus.publish(_BACKWARD_ENDS[self._synced if synced is None else synced])

    def optimizer_steps(self, optimizer: Optimizer, *_: object) -> None:
        self.progress.tick, self.progress.place = self.progress.tick + 1, "the optimizer step"
        if self._bus.is_heard(events.OptimizerSteps):
            self._bus.publish(events.OptimizerSteps(optimizer))

    def batch_ended(self) -> None:
        """After all of the user's hooks. Only a watched batch needs it."""
        due = self.progress.watching and self._audit_due
        self.end_watch()
        if due:
            # A rank may be late whenever the user logs, so the batch after a missed audit gets one try.
            self._repeating_audit = not self._auditor.audit(Point.BATCH) and not self._repeating_audit
            if self._repeating_audit:
                self._auditor.schedule.audit_next_batch()

    def end_watch(self) -> None:
        if self.progress.watching:
            self.progress.watching = False
            self._roster.end_watch()

    def take_off_batch_taps(self) -> None:
        """Of a watched batch that does not end. Its audit still comes."""
        self._roster.end_watch()

    def data_goes_on(self) -> None:
        self._bus.publish(events.DataGoesOn())

    def batches_ended(self, stop: str = "") -> None:
        """`stop` says how the user's code cut the epoch short, if it did."""
        self.end_watch()
        self.progress.training = self.progress.training._replace(end=stop or self.progress.training.end or "ended")
        self.move("the end of the epoch")
        self._bus.publish(events.BatchesEnded())

    def epoch_ended(self) -> None:
        """After all of the user's hooks, and after logged values are reduced."""
        if self.progress.epoch_audited:
            # The loaders of a plain loop may end at different batches, and go round again.
            self._auditor.audit(Point.EPOCH_END, Wait.BRIEFLY if self._job.trainer else Wait.IN_PASSING)

    def training_ends(self, stopped: bool = False) -> None:
        """`stopped`: ahead of its limits, because the user's code asked for that."""
        if stopped:
            self.progress.training = self.progress.training._replace(end="fit")
        self.move("the end of training")
        self._bus.publish(events.TrainingEnds())
        self._auditor.audit(Point.FIT_END)
        self._peers.expect_the_end()

    def evaluation_starts(self) -> None:
        self.has_run, self._evaluation_batches = True, 0
        self.progress.evaluation_audited = self._auditor.schedule.audits_pass("evaluation", self.progress.count)
        self.move("the start of evaluation")
        self._bus.publish(events.EvaluationStarts(self.progress.evaluation_audited))

    def evaluation_batch_starts(self, place: str, index: int) -> None:
        self._evaluation_batches += 1
        self.move(place, index)
        if self._job.stage == "predict" and self._evaluation_batches == FIRST_PREDICTIONS + 1:
            self._auditor.audit(Point.FIRST_PREDICTIONS)
        self._bus.publish(events.EvaluationBatchStarts(self._evaluation_batches))

    def evaluation_step_ends(self, outputs: object) -> None:
        if self._bus.is_heard(events.EvaluationStepEnds):
            self._bus.publish(events.EvaluationStepEnds(outputs))

    def evaluation_hooks_start(self) -> None:
        self.move("the end of evaluation")
        self._bus.publish(events.EvaluationHooksStart())

    def evaluation_ended(self) -> None:
        if self._job.stage != "fit":  # its only audit, and a slow rank's record would come after rank 0 has left
            self._auditor.audit(Point.EVALUATION_END, Wait.WHILE_THEY_WORK)
            self._peers.expect_the_end()
        elif self.progress.evaluation_audited:
            self._auditor.audit(Point.EVALUATION_END)

    def prediction_starts(self) -> None:
        self._peers.expect_the_end()  # ranks predict on their own, and finish when they do
        self.evaluation_starts()

    def prediction_ended(self) -> None:
        if self._evaluation_batches <= FIRST_PREDICTIONS:
            self._auditor.audit(Point.FIRST_PREDICTIONS)
        self._auditor.audit(Point.EVALUATION_END)

    def checkpoint_due(self) -> None:
        # No hook has run since the last audit where one callback saves twice, or two save.
        if self._checkpoint_audited_at != self.progress.tick and not self._report.has_stopped:
            self.progress.tick, self.progress.place = self.progress.tick + 1, "saving a checkpoint"
            self._auditor.audit(Point.CHECKPOINT)
            self._checkpoint_audited_at = self.progress.tick

    def state(self) -> SavedState:
        state: SavedState = {**(self._job.resumed or {}), "format": STATE_FORMAT}
        self._bus.publish(events.StateIsSaved(state))
        return state
