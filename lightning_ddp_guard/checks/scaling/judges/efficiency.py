"""What the gradient norms of the latest audited steps say about the global batch."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from lightning_ddp_guard.checks.scaling import noise, rules
from lightning_ddp_guard.checks.scaling.rules import ScalingEfficiency
from lightning_ddp_guard.core.judge import Outcomes, Section, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Memo, Record

KEPT_STEPS = 32
MATTERS_BELOW = 0.75  # of the gain that N ranks have at best


class EarlierNorms(Memo):
    norms: Sequence[tuple[float, float]] = ()


class GradientNorms(Record):
    """Both are squared."""

    local: float
    averaged: float
    batch: int  # of this rank, in one optimizer step
    adaptive: bool
    past: EarlierNorms = EarlierNorms()
    peak_rate: float = 0.0  # from rank 0


@judges(GradientNorms, ScalingEfficiency)
def judge_norms(records: Sequence[GradientNorms], settings: Settings) -> Outcomes:
    first, world = records[0], len(records)
    norms, local = first.past.norms, sum(record.local for record in records) / world
    if math.isfinite(local) and 0 < first.averaged < math.inf:  # a step that mixed precision skips is not
        norms = [*norms, (local, first.averaged)][-KEPT_STEPS:]
        yield EarlierNorms(norms)
    if (found := noise.estimate(norms, world)) is None:
        yield Undecided(ScalingEfficiency, rules.too_few_samples(len(norms)))
        return
    scale = found.noise_in_batches(world)[1] * first.batch
    section = asdict(found) | {"noise_scale": scale if math.isfinite(scale) else None}
    yield Section("scaling", lambda _: section)
    if found.gain_high <= MATTERS_BELOW * world:
        yield rules.scaling_efficiency(found, world, first.batch, first.adaptive, first.peak_rate)
