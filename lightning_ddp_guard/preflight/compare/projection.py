"""What the runtime rules would find at the number of ranks that the real job has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from lightning_ddp_guard.checks.batchnorm.judges import LocalLayers, judge_layers
from lightning_ddp_guard.checks.scaling.judges.rates import Rates, judge_rates
from lightning_ddp_guard.checks.scaling.judges.sizes import ScheduleLengths, judge_schedules
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.preflight.record.rehearsals import Judged

_SAME = 0.01


class Factors(NamedTuple):
    """From the ranks that ran to the real job. None for what was seen to be neither constant nor proportional."""

    batch: float | None = None
    accumulation: float | None = None
    rate: float | None = None

    def unknown(self) -> list[str]:
        names = ("the batch size", "the accumulation", "the learning rate")
        return [name for name, factor in zip(names, self) if factor is None]


def _factor(alone: Sequence[float], on_ranks: Sequence[float], ranks: int, world_size: int) -> float | None:
    for power in (0, 1, -1) if alone and len(alone) == len(on_ranks) else ():
        if all(math.isclose(one * ranks**power, many, rel_tol=_SAME) for one, many in zip(alone, on_ranks)):
            return float((world_size / ranks) ** power)
    return None


def factors(alone: Rates, on_ranks: Rates, ranks: int, world_size: int) -> Factors:
    rates = [[rate for peak in record.peaks for rate in peak.rates] for record in (alone, on_ranks)]
    accumulation = _factor([alone.window], [on_ranks.window], ranks, world_size)
    return Factors(
        _factor(alone.sizes, on_ranks.sizes, ranks, world_size),
        accumulation if accumulation and (accumulation * on_ranks.window).is_integer() else None,
        _factor(rates[0], rates[1], ranks, world_size),
    )


def of_rates(judged: Judged, by: Factors, world_size: int) -> Iterator[Finding]:
    first = cast(Rates, judged.last[0])
    if judged.settings and by.batch and by.accumulation and by.rate:
        peaks = [replace(peak, rates=[rate * by.rate for rate in peak.rates]) for peak in first.peaks]
        sizes, window = [size * by.batch for size in first.sizes], round(first.window * by.accumulation)
        records = [replace(first, sizes=sizes, window=window, peaks=peaks, resumed_at=None)] * world_size
        yield from (found for found in judge_rates(records, judged.settings) if isinstance(found, Finding))


def of_batchnorm(judged: Judged, batch: float, world_size: int) -> Iterator[Finding]:
    worst = min(cast(Sequence[LocalLayers], judged.last), key=lambda record: (not record.count, record.samples))
    records = [replace(worst, samples=max(1, round(worst.samples * batch)), on_cpu=False)] * world_size
    outcomes = judge_layers(records, judged.settings) if judged.settings else ()
    yield from (found for found in outcomes if isinstance(found, Finding))


def of_schedules(judged: Judged, ranks: int, world_size: int) -> Iterator[Finding]:
    """Only a length that was worked out for one device stays what it is. A shorter one may suit the real job."""
    first = cast(ScheduleLengths, judged.last[0])
    too_long = [
        one._replace(steps=one.steps * ranks / world_size)
        for one in first.schedules
        if (one.length or 0) > 1.5 * one.steps
    ]
    outcomes = (
        judge_schedules([replace(first, schedules=too_long)] * world_size, judged.settings) if judged.settings else ()
    )
    yield from (found for found in outcomes if isinstance(found, Finding))
