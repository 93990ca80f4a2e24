"""What each rank's loss was made of, and what follows from that."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_ddp_guard.checks.loss import rules
from lightning_ddp_guard.checks.loss.rules import (
    DisconnectedLoss,
    GatherWithoutGradient,
    NonFiniteLoss,
    UnevenAccumulation,
    UnevenLossWeight,
)
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Severity
from lightning_ddp_guard.core.judge import Alarm, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Record
from lightning_ddp_guard.core.status import RankStatus

DISCONNECTED = "disconnected"  # the round in which a rank with such a loss waits
WARNING_GAP = 0.25
NO_GAP = 1e-4
STEPS_BEFORE_WARNING = 3
KEPT_STEPS = 32


class SameConnection(Record):
    """Every loss since the last audit reached the model; or, in its own round, this one did so on no rank."""


@judges(SameConnection, DisconnectedLoss)
def judge_connection(records: Sequence[SameConnection], settings: Settings) -> Outcomes:
    yield from ()


def judge_lone_disconnection(statuses: Mapping[int, RankStatus], settings: Settings) -> Alarm | None:
    cut = [rank for rank, status in statuses.items() if status.round.startswith(DISCONNECTED)]
    # The status of a round that has just completed can be stale; one that has stood still is not.
    if not cut or not (first := statuses[cut[0]]).idle or first.silent:
        return None
    ahead = [rank for rank, status in statuses.items() if status.idle and status.backwards > first.backwards]
    lines = dict.fromkeys(ahead, "waits in the all-reduce") | dict.fromkeys(cut, "its loss reaches no parameter")
    return Alarm(rules.disconnected_loss(lines, cut, first.batch)) if ahead else None


class PassesOfAStep(Record):
    count: int
    share: float = 0.0  # what the latest pass's mean was multiplied by; 0 where that was not read


@judges(PassesOfAStep, UnevenAccumulation)
def judge_passes(records: Sequence[PassesOfAStep], settings: Settings) -> Outcomes:
    counts = [record.count for record in records]
    even_share = len(counts) / sum(counts)
    if not ranks.agree(counts) and not all(math.isclose(r.share, even_share, rel_tol=1e-3) for r in records):
        yield rules.uneven_accumulation(counts)


class GradientStops(Record):
    calls: Sequence[tuple[str, Line | None]]  # the operation and line of collectives whose result reached the loss


@judges(GradientStops, GatherWithoutGradient)
def judge_gathers(records: Sequence[GradientStops], settings: Settings) -> Outcomes:
    if call := next((call for record in records for call in record.calls), None):
        yield rules.gather_without_gradient(*call)


class Moment(NamedTuple):
    step: int
    epoch: int
    batch: int


class Losses(Record):
    """Since the last audit."""

    bad: bool
    began: Moment | None  # perhaps before that audit
    weights_spoilt: bool = False
    skipped_by_scaler: bool = False


@judges(Losses, NonFiniteLoss)
def judge_losses(records: Sequence[Losses], settings: Settings) -> Outcomes:
    if bad := [record for record in records if record.bad]:
        severity: Severity = "info" if all(record.skipped_by_scaler for record in bad) else "warning"
        spoilt = any(record.weights_spoilt for record in bad)
        yield rules.non_finite_loss("error" if spoilt else severity, [record.began for record in records])


class Term(NamedTuple):
    """One mean or sum at the top of a loss."""

    targets: float
    weight: float  # of one target in the loss


class WeightGaps(Memo):
    gaps: Sequence[float] = ()  # of the latest audited steps
    counts: Sequence[Sequence[float]] = ()  # by rank and pass, at the latest step that had a gap


class LossTerms(Record):
    passes: Sequence[Sequence[Term]]  # none at the end of the fit
    manual: bool
    accumulates: bool
    past: WeightGaps = WeightGaps()


@judges(LossTerms, UnevenLossWeight)
def judge_weights(records: Sequence[LossTerms], settings: Settings) -> Outcomes:
    known, run_is_over = _with_this_step(records), not records[0].passes
    yield known
    gap = sum(known.gaps) / max(len(known.gaps), 1)
    whole = all(abs(count - round(count)) < 0.01 for own in known.counts for count in own)
    grave = gap >= WARNING_GAP and whole
    if not known.gaps or (grave and len(known.gaps) < STEPS_BEFORE_WARNING and not run_is_over):
        yield Undecided(UnevenLossWeight)
    elif known.counts and gap >= NO_GAP:
        severity: Severity = "warning" if grave else "info"
        first = records[0]
        yield rules.uneven_loss_weight(severity, gap, known.counts, first.manual, first.accumulates, settings.words)


def _with_this_step(records: Sequence[LossTerms]) -> WeightGaps:
    past, passes = records[0].past, [terms for record in records for terms in record.passes]
    if len(set(map(len, passes))) != 1:
        return past
    gaps = [min(_spread([t.targets for t in column]), _spread([t.weight for t in column])) for column in zip(*passes)]
    widest = gaps.index(max(gaps))
    counts = [[terms[widest].targets for terms in record.passes] for record in records]
    return WeightGaps([*past.gaps, gaps[widest]][-KEPT_STEPS:], counts if gaps[widest] > NO_GAP else past.counts)


def _spread(values: Sequence[float]) -> float:
    """For two values, their difference over their mean. It does not grow with the number of values."""
    mean = sum(values) / len(values)
    return 2 * sum(abs(value - mean) for value in values) / len(values) / abs(mean) if mean else 0.0
