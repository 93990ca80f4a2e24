"""Compares the ranks' synced keys just before Lightning reduces them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ddp_guard.checks.metrics import rules
from lightning_ddp_guard.checks.metrics.rules import MismatchedLogKeys
from lightning_ddp_guard.compat import loops, results
from lightning_ddp_guard.compat.patches import Patches
from lightning_ddp_guard.compat.results import Logged
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.runtime.check import BATCH, EVALUATION_END, Ask, Check, Judgement, Passed, Tell
from lightning_ddp_guard.runtime.fingerprint import combine

REDUCTION = "reduction"
MAX_STEP_KEYS = 1000


class SameLogKeys(Check):
    """Ranks need not read their values at the same hook: the progress bar reads on rank 0 alone, and early.

    So a round comes only where a rank is about to block in a reduction anyway, and clears as many keys as
    every rank has so far. At the end of the epoch, rounds go on until all ranks say that they have no more.
    """

    rules = (MismatchedLogKeys,)
    no_evidence = "no epoch or evaluation ended"
    stages = ("fit", "validate", "test")

    def attach(self) -> None:
        run = self.run
        self._pending: list[str] = []
        self._cleared: set[str] = set()
        self._final = self._all_final = False
        self._step_keys: dict[bool, list[str]] = {True: [], False: []}  # by whether they are training's
        self._first_evaluation_batch = Patches()
        self._evaluation_batches = 0
        run.patches.defer(self._first_evaluation_batch.undo)
        for collection in results.all_collections(run.trainer):
            results.before_epoch_read(
                collection, run.patches, run.shield_of(self), partial(self._before_read, collection)
            )
        results.around_final_reads(run.trainer, run.patches, self._final_read)

    def _before_read(self, collection: Any, item: Logged) -> None:
        if item.awaits_reduction and item.name not in self._cleared:
            self._agree([i.name for i in results.logged(collection, current_loader_only=True) if i.awaits_reduction])
        self._cleared.discard(item.name)

    def _final_read(self, original: Callable[[], Any]) -> Any:
        self._final, self._all_final, self._cleared = True, False, set()
        try:
            values = original()
            self.run.shielded(self, self._agree_on_the_end)()
            return values
        finally:
            self._final = False

    def _agree_on_the_end(self) -> None:
        while not self._all_final:
            self._agree([])

    def _agree(self, pending: list[str]) -> None:
        self._pending = pending
        self._cleared, self._all_final = set(pending), True  # what holds if the ranks cannot meet
        record = {"digest": combine(pending), "final": self._final}
        closing = not pending and (self.run.stage != "fit" or loops.is_last_epoch(self.run.trainer))
        self.run.meet(self, REDUCTION, record, closing)

    def hear(self, message: dict[str, Any]) -> None:
        self._cleared, self._all_final = set(self._pending[: message["cleared"]]), message["all_final"]

    # Step-level keys are reduced inside `self.log`, so they are compared afterwards.

    def watch(self, patches: Patches) -> None:
        self._listen(patches, training=True)

    def evaluation_starts(self) -> None:
        self._evaluation_batches = 0

    def evaluation_batch_starts(self, batch: Any, loader: int) -> None:
        self._evaluation_batches += 1
        self._first_evaluation_batch.undo()
        if self._evaluation_batches == 1:
            self._listen(self._first_evaluation_batch, training=False)

    def _listen(self, patches: Patches, training: bool) -> None:
        keys = self._step_keys[training] = []

        def note(item: Logged) -> None:
            if item.on_step and item.synced and not item.is_object and not item.own_group and len(keys) < MAX_STEP_KEYS:
                keys.append(item.name)

        results.on_each_log(results.collection(self.run.trainer), patches, self.run.shield_of(self), note)

    def observe(self, point: str) -> dict[str, Any] | None:
        if point not in (BATCH, EVALUATION_END) or (point == EVALUATION_END and not self._evaluation_batches):
            return None
        self._first_evaluation_batch.undo()
        self._pending = self._step_keys[point == BATCH]
        return {"digest": combine(self._pending), "final": True}

    def answer(self, question: None) -> list[str]:
        return self._pending

    def judge(self, point: str, records: list[dict[str, Any]]) -> Judgement:
        finals = [record["final"] for record in records]
        same = ranks.agree(record["digest"] for record in records)
        keys: list[list[str]] = [self._pending] if same else (yield Ask(None))
        shared = min(map(len, keys))
        cut_short = not same and any(final and len(own) < max(map(len, keys)) for final, own in zip(finals, keys))
        if cut_short or not ranks.agree(own[:shared] for own in keys):
            yield rules.mismatched_keys(keys, reduced=point != REDUCTION)
        elif point == REDUCTION:
            yield Tell({"cleared": shared, "all_final": all(finals)})
            yield Passed(MismatchedLogKeys)
