"""Compares the ranks' synced keys just before they are reduced."""

from collections.abc import Iterator

from lightning_ddp_guard.checks.metrics.judges.keys import (
    NEW_KEY_ROUND,
    KeyNames,
    KeysCleared,
    PendingKeys,
    ShowKeys,
    StepKeys,
    judge_lone_new_key,
)
from lightning_ddp_guard.checks.metrics.rules import MismatchedLogKeys
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS, Context, Observer
from lightning_ddp_guard.taps.fingerprint import combine
from lightning_ddp_guard.taps.tap import Taps

MAX_STEP_KEYS = 1000
MAX_KNOWN = 10_000
_END = ""


class SameLogKeys(Observer):
    """Ranks need not read their values at the same hook: the progress bar reads on rank 0 alone, and early.

    So a round comes only where a rank is about to block in a reduction anyway, and clears as many keys as every rank
    has so far. At the final read, rounds go on until all ranks say that they have no more. Where no audit is due, a key
    that follows the same one as in an earlier, agreed read needs no round.
    """

    rules = (MismatchedLogKeys,)
    no_evidence = "no epoch or evaluation ended"
    stages = STAGES_WITH_METRICS
    status_judges = (judge_lone_new_key,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending: list[str] = []
        self._cleared: set[str] = set()
        self._final = self._all_final = self._answered = False
        self._reduced: list[str] = []  # since the last final read
        self._final_reads = 0, 0  # the count of training batches, and how many there were since
        self._all_agreed = True
        self._known: set[tuple[str, str]] = set()  # which key may follow which
        self._step_keys: dict[Point, list[str]] = {}
        self._first_evaluation_batch = self.taps.nested()
        self.listen(events.EpochValueIsRead, self._before_read)
        self.listen(events.FinalRead, self._final_read)
        self.listen(events.WatchedBatchStarts, lambda _: self._note_step_keys(Point.BATCH, self.batch_taps))
        self.listen(events.EvaluationBatchStarts, self._evaluation_batch_starts)

    def _reads_so_far(self) -> int:
        return self._final_reads[1] if self._final_reads[0] == self.progress.count else 0

    def _start(self) -> str:
        return f"\0{self.job.phase} {self._reads_so_far()}"

    def _needs_round(self, name: str) -> bool:
        return self.in_audited_pass or (self._reduced[-1] if self._reduced else self._start(), name) not in self._known

    def _before_read(self, read: events.EpochValueIsRead) -> None:
        name = read.item.name
        if read.item.awaits_reduction:
            if name not in self._cleared and self._needs_round(name):
                self._agree(read.unreduced(), Wait.AS_THE_JOB_WOULD)
            self._reduced.append(name)
        self._cleared.discard(name)

    def _final_read(self, read: events.FinalRead) -> None:
        if not read.done:
            self._final, self._all_final, self._cleared = True, False, set()
            return
        while not self._all_final and self._needs_round(_END):
            self._agree([], Wait.BRIEFLY if self.job.stage == "fit" else Wait.WHILE_THEY_WORK)
        if self._all_agreed and len(self._known) < MAX_KNOWN:
            self._known.update(zip([self._start(), *self._reduced], [*self._reduced, _END]))
        self._final_reads = self.progress.count, self._reads_so_far() + 1
        self._final, self._reduced, self._all_agreed = False, [], True

    def _agree(self, pending: list[str], wait: Wait) -> None:
        # Without an answer, each further key gets a round of its own, which keeps the ranks' rounds in step.
        self._pending, self._cleared, self._all_final, self._answered = pending, set(), not pending, False
        record = PendingKeys(combine(pending), len(pending), self._final, (self._reads_so_far(), len(self._reduced)))
        self.meet("reduction" if self.in_audited_pass else NEW_KEY_ROUND, record, wait=wait)
        self._all_agreed &= self._answered

    def hear(self, message: Message | Memo) -> Iterator[KeyNames]:
        if isinstance(message, ShowKeys):
            lines = list(map(trainer.logs.line_of, self._pending)) if (trainer := self.job.trainer) else []
            yield KeyNames(self._pending, self._final or message.reduced, message.reduced, lines)
        elif isinstance(message, KeysCleared):
            self._cleared = set(self._pending[: message.count])
            self._all_final, self._answered = message.all_final, True

    def _evaluation_batch_starts(self, batch: events.EvaluationBatchStarts) -> None:
        self._first_evaluation_batch.remove()
        if batch.number == 1 and self.in_audited_pass:
            self._note_step_keys(Point.EVALUATION_END, self._first_evaluation_batch)

    def _note_step_keys(self, point: Point, taps: Taps) -> None:
        names = self._step_keys[point] = []

        def note(logged: events.ValueLogged) -> None:
            item = logged.item
            if item.on_step and item.synced and not (item.is_object or item.own_group) and len(names) < MAX_STEP_KEYS:
                names.append(item.name)

        self.listen(events.ValueLogged, note, taps)

    def observe(self, point: Point) -> Iterator[StepKeys]:
        if point in self._step_keys:
            self._first_evaluation_batch.remove()
            self._pending = self._step_keys.pop(point)
            yield StepKeys(combine(self._pending))
