"""Asks every rank whether it trains on a sample of another's validation items."""

from collections.abc import Iterator

from lightning_ddp_guard.checks.sampling import places
from lightning_ddp_guard.checks.sampling.judges.splits import (
    FoundInTraining,
    LookInTraining,
    ShowValidationItems,
    ValidationItems,
    ValidationSet,
)
from lightning_ddp_guard.checks.sampling.members import Members, members_drawn_by
from lightning_ddp_guard.checks.sampling.rules import SplitLeak
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message, Record
from lightning_ddp_guard.engine.observer import Context, Observer

SOUGHT = 64  # validation items; more where only a part of the training set is read
MAX_SOUGHT = 2048


class SameSplit(Observer):
    rules = (SplitLeak,)
    among = "data"
    no_evidence = "there is no validation set whose items can be told apart"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trained: list[Members] | None = None
        self._unjudged: dict[str, Members] = {}

    def observe(self, point: Point) -> Iterator[ValidationSet]:
        trainer = self.job.trainer
        if (point is Point.FIRST_BATCH or self.follows_evaluations(point)) and self.progress.count:
            if self._trained is None and not (trainer and trainer.overfits) and self.job.evaluation_loaders():
                self._read_datasets()
            yield from (ValidationSet(name, members.set_digest()) for name, members in self._unjudged.items())

    def locate(self, finding: Finding) -> Line | None:
        made_at = self.job.line_of("evaluation loaders")
        return places.of_split(made_at) or made_at

    def _read_datasets(self) -> None:
        self._trained = [found for loader in self.job.training_loaders() if (found := members_drawn_by(loader))]
        for index, loader in enumerate(self.job.evaluation_loaders() if self._trained else ()):
            # Positions mean the same only in cuts of one dataset.
            if (members := members_drawn_by(loader)) and (members.by_content or members.named):
                self._unjudged[f"validation loader {index}"] = members

    def hear(self, message: Message | Memo) -> Iterator[Record]:
        trained = self._trained or []
        coverage = min(members.coverage for members in trained)
        if isinstance(message, ShowValidationItems):
            count = min(MAX_SOUGHT, round(SOUGHT / coverage)) if message.owner == self.rank else 0
            yield ValidationItems(message.loader, self._unjudged[message.loader].some(count))
        elif isinstance(message, LookInTraining):
            hits = max(other.holds(message.ids) for other in trained)
            members = self._unjudged.pop(message.loader)
            by_content, comparable = members.by_content, any(other.context == members.context for other in trained)
            yield FoundInTraining(
                message.loader, message.owner, len(message.ids), hits, coverage, by_content, comparable
            )
