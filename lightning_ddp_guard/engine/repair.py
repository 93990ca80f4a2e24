"""`Repair`: says whether it is safe here; all ranks agree; then it applies, and its taps undo it."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.judge import Declined, Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Message, Record
from lightning_ddp_guard.core.rule import RULES, Rule
from lightning_ddp_guard.engine.observer import Announcement, Context, Participant
from lightning_ddp_guard.taps.tap import Account


class Readiness(Record):
    rules: Sequence[str]
    obstacle: str


class GoAhead(Message):
    pass


@judges(Readiness)
def judge_readiness(records: Sequence[Readiness], settings: Settings) -> Outcomes:
    if obstacle := next((record.obstacle for record in records if record.obstacle), ""):
        yield from (Declined(RULES[rule], obstacle) for rule in records[0].rules)
    else:
        yield GoAhead()


class Repair(Participant):
    """Runs only where `fix` names one of its rules.

    After an error on one rank, the repair's `taps` are silent there, and come off on all ranks at their next round.
    Whatever leads to a collective belongs in `collective_taps`, which keep running until then.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.controls = context.controls
        self.collective_taps = self.taps.nested(Account(self.taps.account.meter, self.taps.account.on_error))
        self._announced: set[tuple[str, str]] = set()

    def obstacle(self) -> str:
        """Why it would not be safe on this rank, if it would not."""
        return ""

    def apply(self) -> None:
        """On every rank, or on none."""
        raise NotImplementedError

    def readiness(self) -> Readiness:
        return Readiness([rule.id for rule in self.rules if self.settings.repairs(rule)], self.obstacle())

    def announce(self, finding: Finding) -> None:
        """Say once what was changed. It is entered at the next round."""
        if (finding.rule, finding.subject) not in self._announced:
            self._announced.add((finding.rule, finding.subject))
            self._context.announcements.append(Announcement(finding))

    def decline(self, rule: type[Rule], reason: str) -> None:
        if (rule.id, reason) not in self._announced:
            self._announced.add((rule.id, reason))
            self._context.announcements.append(Announcement(declined=(rule.id, reason)))

    def vote(self, size: int, numbers: Callable[[], Sequence[int]]) -> list[int] | None:
        """The largest of each of `size` numbers over the ranks, in the training group.

        `numbers` should hold all the local work that the collectives after it need. If it fails on any rank, or the
        repair has failed there before, the repair ends on all ranks here, and this gives None.
        """
        own = self.taps.contain(numbers)()
        votes = torch.tensor([1, *[0] * size] if own is None else [0, *own], device=self.job.device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        failed, *agreed = votes.tolist()
        if failed:
            self.taps.remove()
        return None if failed else agreed
