"""Judges: pure functions from the records of all ranks to findings.

No judge says "passed". A rule has passed when its evidence came from every rank and its judge had nothing against it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.record import Frozen, Memo, Message, Record
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.status import RankStatus
from lightning_ddp_guard.core.wording import Wording

Own = TypeVar("Own")
Seen = TypeVar("Seen", bound=Record)


class Settings(Frozen):
    """The options of one family of rules."""

    options: Options = Options()
    arguments: object = None  # of the family's own callback
    words: Wording = Wording()

    def own(self, kind: type[Own]) -> Own | None:
        return self.arguments if isinstance(self.arguments, kind) else None

    def considers(self, rule: type[Rule], subject: str) -> bool:
        return not self.options.ignores(rule.id, subject)

    def repairs(self, rule: type[Rule], subject: str | None = None) -> bool:
        asked = rule.repairable and any(name in self.options.fix for name in (rule.id, *rule.formerly))
        return asked and not self.options.ignores(rule.id, subject)


class Undecided(Frozen):
    """These records are too little for the rule to pass."""

    rule: type[Rule]
    reason: str = ""


class Excused(Frozen):
    """Why there is no finding where a reader might expect one."""

    rule: type[Rule]
    reason: str


class Declined(Frozen):
    """Why a repair that was asked for is not made."""

    rule: type[Rule]
    reason: str


class Section(Frozen):
    """A top-level field of the report, as a function of what it held, or of None."""

    name: str
    revise: Callable[[object], object]


class LookAgain(Frozen):
    """All ranks are to audit their next batch."""


Outcome = Finding | Undecided | Excused | Declined | Section | LookAgain | Message | Memo
Outcomes = Iterator[Outcome]


class Judge(Frozen):
    decide: Callable[[Sequence[Record], Settings], Iterable[Outcome]]
    evidence_for: tuple[type[Rule], ...]


JUDGES: dict[type[Record], Judge] = {}
Decide = Callable[[Sequence[Seen], Settings], Outcomes]


def judges(record: type[Seen], *evidence_for: type[Rule]) -> Callable[[Decide[Seen]], Decide[Seen]]:
    """Make a function the judge of one kind of record. It gets them in rank order."""

    def register(decide: Decide[Seen]) -> Decide[Seen]:
        JUDGES[record] = Judge(cast(Decide[Record], decide), evidence_for)
        return decide

    return register


class Alarm(Frozen):
    """A finding made while ranks cannot meet. `fatal` overrides `fail_on`, except `"never"`."""

    finding: Finding
    fatal: bool | None = None


# Runs on a watchdog's thread, on the latest status of each rank that it can hear.
StatusJudge = Callable[[Mapping[int, RankStatus], Settings], Alarm | None]
