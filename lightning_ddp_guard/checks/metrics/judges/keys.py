"""Whether the ranks are about to reduce the same keys, in the same order."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.metrics import rules
from lightning_ddp_guard.checks.metrics.rules import MismatchedLogKeys
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Alarm, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Message, Question, Record
from lightning_ddp_guard.core.status import RankStatus, Wait

NEW_KEY_ROUND = "new-log-key"


class PendingKeys(Record):
    digest: str
    count: int
    final: bool  # this rank has no more after these
    position: tuple[int, int]  # final reads since the latest training batch, and keys reduced since the last of them


class StepKeys(Record):
    """They were reduced inside `self.log`, so they are compared afterwards."""

    digest: str


class ShowKeys(Question):
    reduced: bool


class KeyNames(Record):
    names: Sequence[str]
    final: bool
    reduced: bool
    lines: Sequence[Line | None] = ()  # one for each name


class KeysCleared(Message):
    count: int
    all_final: bool


@judges(PendingKeys, MismatchedLogKeys)
def judge_pending(records: Sequence[PendingKeys], settings: Settings) -> Outcomes:
    if not ranks.agree(record.position for record in records):  # they fell out of step when a round was missed
        yield Undecided(MismatchedLogKeys)
    elif ranks.agree(record.digest for record in records):
        yield KeysCleared(records[0].count, all(record.final for record in records))
    else:
        yield ShowKeys(reduced=False)


@judges(StepKeys)
def judge_step_keys(records: Sequence[StepKeys], settings: Settings) -> Outcomes:
    if not ranks.agree(records):
        yield ShowKeys(reduced=True)


@judges(KeyNames, MismatchedLogKeys)
def judge_names(records: Sequence[KeyNames], settings: Settings) -> Outcomes:
    keys = [record.names for record in records]
    shared, most = min(map(len, keys)), max(map(len, keys))
    cut_short = any(record.final and len(record.names) < most for record in records)
    if cut_short or not ranks.agree(names[:shared] for names in keys):
        yield rules.mismatched_keys(
            keys, records[0].reduced, {n: at for r in records for n, at in zip(r.names, r.lines)}
        )
    else:
        yield KeysCleared(shared, all_final=False)


def judge_lone_new_key(statuses: Mapping[int, RankStatus], settings: Settings) -> Alarm | None:
    """In an epoch without an audit, ranks meet only over keys that are new. So one that stays away has others."""
    new = [rank for rank, status in statuses.items() if status.round.startswith(NEW_KEY_ROUND) and status.idle >= 1]
    as_ever = [rank for rank, status in statuses.items() if new and _stays_away(status, statuses[new[0]])]
    return Alarm(rules.keys_changed(new, as_ever)) if as_ever else None


def _stays_away(status: RankStatus, waiting: RankStatus) -> bool:
    if status.training == waiting.training:
        return not status.round and status.whereabouts.in_logging and status.waits
    # The waiting rank's status may be older than this one, unless this one has stood still too.
    gone_on = status.training[:2] > waiting.training[:2] and status.idle >= 1 and not waiting.silent
    return gone_on and waiting.wait is Wait.AS_THE_JOB_WOULD
