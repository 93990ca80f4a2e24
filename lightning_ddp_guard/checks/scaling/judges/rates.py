"""Holds the peak learning rates against the global batch, and works out the factors that would mend them."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from lightning_ddp_guard.checks.scaling import rules
from lightning_ddp_guard.checks.scaling.reference import TOLERANCE, Reference
from lightning_ddp_guard.checks.scaling.rules import UnscaledLr
from lightning_ddp_guard.core.finding import Severity
from lightning_ddp_guard.core.judge import Declined, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Frozen, Message, Record
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.core.wording import Wording

Fit = Literal["fits", "high", "low"]


class Peak(Frozen):
    """Of one optimizer."""

    rates: Sequence[float]  # by group
    adaptive: bool = False
    final: bool = True  # they can no longer rise
    set_by_hand: bool = False


class Rates(Record):
    sizes: Sequence[float]  # of a batch from each loader
    window: int = 1  # batches in one optimizer step
    peaks: Sequence[Peak] = ()  # from rank 0
    steady: bool = True  # the sizes do not vary
    manual: bool = False
    before_first_step: bool = False
    resumed_at: tuple[float, float] | None = None  # the checkpoint's global batch and peak


class GlobalBatch(Message):
    samples: float
    settled: bool  # no more records are needed


class RatesToMend(Record):
    rates: Rates


class ScaleRates(Message):
    factors: Mapping[int, float]  # by optimizer


def _global_batch(records: Sequence[Rates]) -> tuple[float, str]:
    """With the sum that gives it."""
    together, window = sum(sum(record.sizes) for record in records), records[0].window
    how = f"{together / len(records):.10g} x {plural(len(records), 'rank')}"
    return together * window, how + (f" x {window} accumulated" if window > 1 else "")


class _Comparison:
    def __init__(self, records: Sequence[Rates], reference: Reference, settings: Settings) -> None:
        first, self.reference = records[0], reference
        self.peaks, self.one_reference = first.peaks, len(reference.rates) == 1
        by_loader = [sum(column) for column in zip(*(record.sizes for record in records))]
        # What a recipe may have meant by "the batch": one loader's, or one without idle steps.
        readings = {
            size * w
            for size in (*by_loader, sum(by_loader))
            for w in {first.window, 1 if first.manual else first.window}
        }
        self._ranges = [reference.passing_factors(batch) for batch in readings]
        self._slack = 1.0 if all(record.steady for record in records) else 1.3
        self.fits = [self._fit(index) for index in range(len(self.peaks))]
        self.uncertain = self.one_reference and "fits" in self.fits  # the others may have rates of their own
        off = [
            i for i, fit in enumerate(self.fits) if fit != "fits" and settings.considers(UnscaledLr, f"optimizer {i}")
        ]
        self.wrong = [i for i in off if not self.uncertain or math.isclose(self.nearest(i), self.rate(i), rel_tol=1e-6)]

    def rate(self, index: int) -> float:
        return self.reference.rates[index % len(self.reference.rates)]

    def nearest(self, index: int) -> float:
        """The peak of the group that the reference is most likely about."""
        return min(
            self.peaks[index].rates, key=lambda peak: abs(math.log(peak / self.rate(index))) if peak > 0 else math.inf
        )

    def _fit(self, index: int) -> Fit:
        factors = [peak / self.rate(index) for peak in self.peaks[index].rates]
        if any(low / self._slack <= factor <= high * self._slack for factor in factors for low, high in self._ranges):
            return "fits"
        return "high" if min(filter(None, factors), default=0) > max(high for _, high in self._ranges) else "low"


@judges(Rates, UnscaledLr)
def judge_rates(records: Sequence[Rates], settings: Settings) -> Outcomes:
    first, (batch, how) = records[0], _global_batch(records)
    if (reference := settings.own(Reference)) is None:
        yield from (
            [Undecided(UnscaledLr)]
            if first.before_first_step
            else _without_reference(first, len(records), batch, settings.words)
        )
        yield GlobalBatch(batch, settled=not first.before_first_step)
        return
    found = _Comparison(records, reference, settings)
    sure = all(first.peaks[i].final or (found.fits[i] == "high" and not first.before_first_step) for i in found.wrong)
    severity: Severity = "warning" if found.uncertain else "error"
    for index in found.wrong if sure else ():
        peak, adaptive = found.nearest(index), first.peaks[index].adaptive
        yield rules.unscaled_lr(
            severity, f"optimizer {index}", peak, found.rate(index), batch, how, reference, adaptive
        )
    if not sure:
        yield Undecided(UnscaledLr, "the learning rate had not reached its peak")
    elif first.before_first_step:
        yield Undecided(UnscaledLr)
    yield GlobalBatch(batch, settled=sure if found.wrong else all(peak.final for peak in first.peaks))


def _without_reference(first: Rates, world: int, batch: float, words: Wording) -> Outcomes:
    if world == 1:
        yield Undecided(UnscaledLr, "no ranks split the data between them, and there is no reference")
    elif first.resumed_at is None:
        yield Undecided(UnscaledLr, f"it needs a reference: {words.reference}")
    else:
        peak, (batch_before, peak_before) = max(first.peaks[0].rates), first.resumed_at
        if math.isclose(peak, peak_before, rel_tol=TOLERANCE) and abs(math.log(batch / batch_before)) > 3 * TOLERANCE:
            yield rules.resumed_with_other_batch(peak, batch_before, batch, first.peaks[0].adaptive)


@judges(RatesToMend)
def judge_mending(records: Sequence[RatesToMend], settings: Settings) -> Outcomes:
    reference, rates = settings.own(Reference), [record.rates for record in records]
    assert reference is not None
    found, (batch, _) = _Comparison(rates, reference, settings), _global_batch(rates)
    if reason := _obstacle(found):
        yield Declined(UnscaledLr, reason)
    factors = {} if reason else _factors(found, batch)
    for index, factor in factors.items():
        yield rules.rate_scaled(f"optimizer {index}", found.nearest(index), factor, batch)
    yield ScaleRates(factors)


def _obstacle(found: _Comparison) -> str:
    if any(found.peaks[index].set_by_hand or found.nearest(index) <= 0 for index in found.wrong):
        return "the learning rate is set by hand, or by a schedule whose peak cannot be foreseen"
    return (
        "one optimizer fits the reference, which may not be about the others" if found.wrong and found.uncertain else ""
    )


def _factors(found: _Comparison, batch: float) -> dict[int, float]:
    to_reference = {index: found.rate(index) / found.nearest(index) for index in found.wrong}
    if found.one_reference and to_reference:  # the nearest optimizer sets the base, and the others keep their ratio
        to_reference = dict.fromkeys(found.wrong, min(to_reference.values(), key=lambda ratio: abs(math.log(ratio))))
    # A schedule's highest step can fall just short of the rate that it was given.
    return {
        index: found.reference.advised_factor(batch, found.peaks[index].adaptive)
        * (1 if abs(ratio - 1) < TOLERANCE else ratio)
        for index, ratio in to_reference.items()
    }
