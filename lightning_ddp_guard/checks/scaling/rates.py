"""Holds the peak rates against the global batch, and scales them on request."""

import math
from typing import Any

from lightning_ddp_guard.checks.scaling import rules
from lightning_ddp_guard.checks.scaling.peaks import Peaks
from lightning_ddp_guard.checks.scaling.reference import TOLERANCE, Reference, is_adaptive
from lightning_ddp_guard.checks.scaling.rules import UnscaledLr
from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.compat.patches import Patches, Unavailable
from lightning_ddp_guard.core.finding import Severity
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.runtime.check import (
    BATCH,
    EPOCH_END,
    FIRST_BATCH,
    FIT_END,
    Check,
    Judgement,
    Passed,
    Skipped,
    Tell,
)

SIZES_TO_AVERAGE = 4  # where no loader declares its batch size and the sizes vary


class ScaledRate(Check):
    rules = (UnscaledLr,)
    no_evidence = "the batch size or the peak rate could not be told"
    runs_alone = True

    def attach(self) -> None:
        self._peaks: list[Peaks] = []
        self._sizes: list[list[int]] = []
        self._window = 0  # batches in the first optimizer step, under manual optimization
        self._batch: float | None = None
        self._done = False

    def model_wrapped(self) -> None:
        self._configured = [Peaks(self.run.trainer, optimizer) for optimizer in self.run.trainer.optimizers]

    def training_starts(self) -> None:
        trainer, saved = self.run.trainer, (self.run.resumed or {}).get("peak_rates", [])
        known = {id(peaks.optimizer): peaks for peaks in self._configured}
        self._peaks = [known.get(id(optimizer)) or Peaks(trainer, optimizer) for optimizer in trainer.optimizers]
        for index, peaks in enumerate(self._peaks):
            peaks.note_restored(saved[index] if index < len(saved) else None, self.run.resumed is not None)
        if self.settings and len(self.settings.rates) not in (1, len(self._peaks)):
            raise Unavailable(
                f"reference_lr has {len(self.settings.rates)} rates, for {plural(len(self._peaks), 'optimizer')}"
            )

    def watch(self, patches: Patches) -> None:
        short = self.run.trainer.is_last_batch and self.run.position.batch > 0
        if self.run.count > 1 and not short and len(self._sizes) < 16:
            self._sizes.append(self.run.batch_sizes)

    def before_step(self, optimizer: Any) -> None:
        self._window = self._window or self.run.count
        for peaks in self._peaks:
            if peaks.optimizer is optimizer:
                peaks.note_step()

    def save(self, state: dict[str, Any]) -> None:
        if self._batch is not None:
            state.update(global_batch=self._batch, peak_rates=[peaks.values for peaks in self._peaks])

    def observe(self, point: str) -> dict[str, Any] | None:
        if point == FIRST_BATCH:
            self._sizes = [self.run.batch_sizes]
        if self._done or not self._peaks or point not in (FIRST_BATCH, BATCH, EPOCH_END, FIT_END):
            return None
        sizes = [entry for entry in self._sizes if entry and len(entry) == len(self._sizes[0])]
        steady = self._is_declared() or (len(sizes) > 1 and all(entry == sizes[0] for entry in sizes))
        if not sizes or not (steady or len(sizes) >= SIZES_TO_AVERAGE or point in (EPOCH_END, FIT_END)):
            return None
        return {"sizes": [sum(column) / len(sizes) for column in zip(*sizes)], "steady": steady}

    def _is_declared(self) -> bool:
        try:
            sizes = [loaders.declared_batch_size(loader) for loader in loaders.training_loaders(self.run.trainer)]
        except Unavailable:
            return False
        return sizes == self.run.batch_sizes

    def hear(self, message: dict[str, Any]) -> None:
        self._batch, self._done = message["batch"], message["done"]
        if self._done and not any(peaks.by_hand for peaks in self._peaks):
            self.run.auditor.make_sparse(self, "before_step")
        for peaks, factor in zip(self._peaks, message["factors"]):
            peaks.scale(factor)

    def judge(self, point: str, records: list[dict[str, Any]]) -> Judgement:
        run, automatic = self.run, self.run.module.automatic_optimization
        if not automatic and not self._window:
            return
        window = run.trainer.accumulate_grad_batches if automatic else self._window
        per_loader = [sum(column) for column in zip(*(record["sizes"] for record in records))]
        batch = sum(per_loader) * window
        how = f"{sum(per_loader) / len(records):.10g} x {plural(len(records), 'rank')}"
        how += f" x {window} accumulated" if window > 1 else ""
        told: dict[str, Any] = {"batch": batch, "done": False, "factors": []}
        if self.settings is None:
            if point != FIRST_BATCH:
                yield self._without_reference(batch, how)
            yield Tell(told | {"done": point != FIRST_BATCH})
            return
        # Readings of "the batch" that a recipe may have meant: one loader's, or one without idle steps.
        readings = {
            batch,
            *(size * w for size in (*per_loader, sum(per_loader)) for w in {window, window if automatic else 1}),
        }
        slack = 1.0 if all(record["steady"] for record in records) else 1.3
        verdicts = [self._compare(index, readings, slack) for index in range(len(self._peaks))]
        wrong = self._to_blame(verdicts)
        if wrong and self.repairs(UnscaledLr) and self._batch is None and self._can_repair(wrong, verdicts):
            yield from self._repair(wrong, batch, told)
            return
        final = [
            self._peaks[index].is_final(point == FIT_END) or (verdicts[index] == "high" and point != FIRST_BATCH)
            for index in wrong
        ]
        for index in wrong if all(final) else ():
            peaks, rate = self._peaks[index], self._reference_rate(index)
            severity: Severity = "warning" if "fits" in verdicts and len(self.settings.rates) == 1 else "error"
            peak, adaptive = self._nearest(index), is_adaptive(peaks.optimizer)
            yield rules.unscaled_lr(severity, f"optimizer {index}", peak, rate, batch, how, self.settings, adaptive)
        if not wrong and point != FIRST_BATCH:
            yield Passed(UnscaledLr)
        settled = all(final) if wrong else all(peaks.is_final(False) for peaks in self._peaks)
        if settled or self._batch is None:
            yield Tell(told | {"done": settled})

    def _reference_rate(self, index: int) -> float:
        reference: Reference = self.settings
        return reference.rates[index % len(reference.rates)]

    def _nearest(self, index: int) -> float:
        """The peak of the group that the reference is most likely about."""
        rate = self._reference_rate(index)
        return min(self._peaks[index].values, key=lambda peak: abs(math.log(peak / rate)) if peak > 0 else math.inf)

    def _compare(self, index: int, readings: set[float], slack: float) -> str:
        rate, values = self._reference_rate(index), self._peaks[index].values
        ranges = [self.settings.passing_factors(batch) for batch in readings]
        if any(low / slack <= peak / rate <= high * slack for peak in values for low, high in ranges):
            return "fits"
        return (
            "high"
            if min(peak for peak in values if peak or not any(values)) / rate > max(high for _, high in ranges)
            else "low"
        )

    def _to_blame(self, verdicts: list[str]) -> list[int]:
        off = [i for i, v in enumerate(verdicts) if v != "fits" and self.considers(UnscaledLr, f"optimizer {i}")]
        if "fits" in verdicts and len(self.settings.rates) == 1:  # the others may have rates of their own
            return [i for i in off if math.isclose(self._nearest(i), self._reference_rate(i), rel_tol=1e-6)]
        return off

    def _can_repair(self, wrong: list[int], verdicts: list[str]) -> bool:
        certain = len(self.settings.rates) > 1 or "fits" not in verdicts
        first_step = self.run.count == 1 and self.run.module.automatic_optimization
        hand_set = any(self._peaks[i].by_hand or (first_step and self._peaks[i].has_moved()) for i in wrong)
        return certain and not hand_set and all(self._nearest(index) > 0 for index in wrong)

    def _repair(self, wrong: list[int], batch: float, told: dict[str, Any]) -> Judgement:
        # With one reference, the optimizer nearest to it sets the base, and the others keep their ratio to it.
        anchor = min(wrong, key=lambda index: abs(math.log(self._nearest(index) / self._reference_rate(index))))
        factors = [1.0] * len(self._peaks)
        for index in wrong:
            base = index if len(self.settings.rates) > 1 else anchor
            law = self.settings.advised_factor(batch, is_adaptive(self._peaks[index].optimizer))
            to_reference = self._reference_rate(base) / self._nearest(base)
            # A schedule's highest step can fall just short of the rate that it was given.
            factors[index] = law * (1.0 if abs(to_reference - 1) < TOLERANCE else to_reference)
            before = self._nearest(index)
            yield UnscaledLr.repair(
                f"optimizer {index}",
                f"The peak rate was scaled from {before:.4g} to {before * factors[index]:.4g} for the global batch"
                f" of {batch:,.10g}, with its other groups and its schedulers.",
                fix=f"set the peak rate to {before * factors[index]:.4g}",
            )
        yield Tell(told | {"factors": factors})

    def _without_reference(self, batch: float, how: str) -> Any:
        peaks, resumed = self._peaks[0], self.run.resumed or {}
        peak, adaptive = max(peaks.values), is_adaptive(peaks.optimizer)
        before, rates = resumed.get("global_batch"), resumed.get("peak_rates")
        if self.run.world_size == 1:
            return Skipped(UnscaledLr, "there is one process, and no reference")
        same_rate = rates and math.isclose(peak, max(rates[0]), rel_tol=TOLERANCE)
        if before and same_rate and abs(math.log(batch / before)) > 3 * TOLERANCE:
            return rules.resumed_with_other_batch(peak, before, batch, adaptive)
        return rules.no_reference(peak, batch, how, self.run.world_size, adaptive)
