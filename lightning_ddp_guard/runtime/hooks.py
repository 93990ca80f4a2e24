"""The one Lightning callback that does the work, however many families are on."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_ddp_guard.compat import ddp, loops
from lightning_ddp_guard.compat.namespaces import Callback
from lightning_ddp_guard.compat.patches import Patches, Unavailable
from lightning_ddp_guard.runtime import check as points
from lightning_ddp_guard.runtime import summary
from lightning_ddp_guard.runtime.run import Run

if TYPE_CHECKING:
    from lightning_ddp_guard.runtime.session import Session

STATE_KEY = "ddp_guard"
STATE_FORMAT = 1


class Hooks(Callback):
    """Where Lightning lacks a seam that is used here, the nearest callback hook stands in for it."""

    def __init__(self, run: Run, session: "Session") -> None:
        self.run, self.session, self.auditor, self.position = run, session, run.auditor, run.position
        self.has_run = False
        self._seams: set[str] = set()
        self._watch = Patches()
        self._audit_due = False
        self._data_seen = False
        self._checkpoint_audited_at = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Callback, ()  # a copy of the Trainer gets an idle callback, not this stage's threads

    def attach(self) -> None:
        trainer, patches = self.run.trainer, self.run.patches
        seams = {
            "epoch data": (loops.before_epoch_data, self._epoch_starts),
            "epoch end": (loops.after_epoch_hooks, self._epoch_ended),
            "checkpoint": (loops.before_checkpoints, self._checkpoint_due),
        }
        for name, (install, act) in seams.items():
            with suppress(Unavailable):
                install(trainer, patches, act)
                self._seams.add(name)

    def detach(self) -> None:
        self._watch.undo()
        self.run.watching = False

    def _is_live(self) -> bool:
        # The tuners run the loops with every callback taken out.
        return self in self.run.trainer.callbacks

    def _move(self, place: str, batch: int | None = None) -> None:
        self.position.move(place, batch)
        self.session.team.raise_if_stopped()

    # Training.

    def on_train_start(self, *_: Any) -> None:
        with self.run.meter:
            self._move("the start of training")
            self.auditor.dispatch("training_starts")

    def on_train_epoch_start(self, *_: Any) -> None:
        self._move("the start of the epoch", -1)
        if "epoch data" not in self._seams:
            self._epoch_starts()

    def _epoch_starts(self) -> None:
        if self._is_live():
            with self.run.meter:
                trainer = self.run.trainer
                self.position.training = trainer.current_epoch, self.run.count, ""
                self.auditor.dispatch("epoch_starts")
                if not self._data_seen or trainer.reload_dataloaders_every_n_epochs:
                    self._data_seen = True
                    self.auditor.audit(points.DATA_READY)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        run = self.run
        with run.meter:
            self.auditor.dispatch("batch_fetched")
            run.count += 1
            last = trainer.is_last_batch or index + 1 >= trainer.num_training_batches
            self.position.training = trainer.current_epoch, run.count, "data" if last else ""
            self.position.backwards = run.count, 0
            self._move("training_step", index)
            self.auditor.dispatch("batch_starts", batch)
            run.watching, self._audit_due = run.schedule.plan(run.count, loops.batches_until_step(trainer, index))
            if run.watching:
                self._begin_watch(batch)

    def _begin_watch(self, batch: Any) -> None:
        run = self.run
        run.measure(batch)
        if run.count == 1:
            self.has_run = True
            facts = summary.run_facts(run)
            run.note("run", run.noted("run", {}) | facts)
            if run.world_size > 1:
                self.auditor.ledger.say(summary.opening_line(facts, run.world_size))
            self.auditor.audit(points.FIRST_BATCH)
        self.auditor.dispatch("watch", self._watch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        with self.run.meter:
            self.auditor.dispatch("before_backward", loss)
            if ddp.backward_syncs(trainer):
                self.position.backwards = self.run.count, self.position.backwards[1] + 1
            self._move("backward")

    def on_after_backward(self, *_: Any) -> None:
        self.position.place = "the end of backward"
        if self.auditor.listeners("after_backward"):
            with self.run.meter:
                self.auditor.dispatch("after_backward")

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any, *_: Any) -> None:
        self.position.move("the optimizer step")
        if self.auditor.listeners("before_step"):
            with self.run.meter:
                self.auditor.dispatch("before_step", optimizer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._move("the end of the batch")
        if self.run.watching:
            try:
                loops.after_batch_hooks(trainer, self._watch, self._batch_ended)
            except Unavailable:
                self._batch_ended()

    def _batch_ended(self) -> None:
        with self.run.meter:
            self.detach()
            if self._audit_due:
                self.auditor.audit(points.BATCH)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        with self.run.meter:
            self.detach()
            epoch, count, why = self.position.training
            self.position.training = epoch, count, why or "ended"
            self._move("the end of the epoch")
            self.auditor.dispatch("batches_ended")
            if "epoch end" not in self._seams:
                self._epoch_ended()

    def _epoch_ended(self) -> None:
        trainer = self.run.trainer
        if self._is_live():
            with self.run.meter:
                if trainer.training:
                    self.auditor.audit(points.EPOCH_END, closing=loops.is_last_epoch(trainer))
                else:
                    self.auditor.audit(points.EVALUATION_END, closing=self.run.stage != "fit")
                    if self.run.stage != "fit":
                        self.session.team.expect_the_end()

    def on_train_end(self, *_: Any) -> None:
        with self.run.meter:
            self._move("the end of training")
            self.auditor.audit(points.FIT_END, closing=True)
            self.session.team.expect_the_end()

    def on_fit_end(self, *_: Any) -> None:
        self._move("the end of fit")

    # Evaluation.

    def _evaluation_starts(self, trainer: Any, pl_module: Any) -> None:
        with self.run.meter:
            self.has_run = True
            self._move("the start of evaluation")
            self.auditor.dispatch("evaluation_starts")

    def _evaluation_batch_starts(
        self, trainer: Any, module: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        with self.run.meter:
            self._move("test_step" if trainer.testing else "validation_step", index)
            self.auditor.dispatch("evaluation_batch_starts", batch, dataloader_idx)

    def _evaluation_ends(self, trainer: Any, pl_module: Any) -> None:
        self._move("the end of evaluation")
        if "epoch end" not in self._seams:
            self._epoch_ended()

    on_validation_start = on_test_start = _evaluation_starts
    on_validation_batch_start = on_test_batch_start = _evaluation_batch_starts  # type: ignore[assignment]
    on_validation_epoch_end = on_test_epoch_end = _evaluation_ends

    def on_predict_batch_start(
        self, trainer: Any, module: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        self._move("predict_step", index)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self.session.team.expect_the_end()  # ranks predict on their own, and finish when they do

    # Checkpoints, and the end.

    def _checkpoint_due(self) -> None:
        # No hook has run since the last audit where one callback saves twice, or two save.
        if self._is_live() and self._checkpoint_audited_at != self.position.tick:
            with self.run.meter:
                self.position.move("saving a checkpoint")
                self.auditor.audit(points.CHECKPOINT)
                self._checkpoint_audited_at = self.position.tick

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self.has_run and self.run.stage == "fit" and not loops.in_signal_handler():
            self._checkpoint_due()
        if self.run.stage == "fit":
            checkpoint[STATE_KEY] = self.state()

    def state(self) -> dict[str, Any]:
        state = {**(self.run.resumed or {}), "format": STATE_FORMAT}
        with self.run.meter:
            self.auditor.dispatch("save", state)
        return state

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(STATE_KEY)
        self.run.resumed = state if isinstance(state, dict) and state.get("format") == STATE_FORMAT else {}

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.session.fail(exception)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.session.close()
