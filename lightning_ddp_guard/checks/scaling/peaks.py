"""The peak rate of each parameter group: as planned, or as seen where the user sets rates by hand."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from lightning_ddp_guard.checks.scaling import curves
from lightning_ddp_guard.checks.scaling.probing import probe
from lightning_ddp_guard.core.job import Job, Scheduled
from lightning_ddp_guard.engine import lengths
from lightning_ddp_guard.taps.schedulers import Curve

ASSUMED_STEPS = 10_000
STEPS_WITHOUT_A_RISE = 3


def current_rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


class Peaks:
    """Of one optimizer, as a checkpoint or the rate finder left it, before the first epoch's hooks."""

    def __init__(
        self,
        optimizer: Optimizer,
        scheduled: Sequence[Scheduled],
        earlier: Sequence[float],
        resumed: bool,
        manual: bool,
    ) -> None:
        """`earlier` holds a checkpoint's peaks, or the rates as they were configured."""
        self.optimizer = optimizer
        self.timed = [entry for entry in scheduled if not entry.on_plateau]
        self._steps_by_hand = bool(scheduled) and manual
        self._expected = self._latest = current_rates(optimizer)  # at the first step, unless set by hand
        self._planned = [float(g.get("initial_lr") or rate) for g, rate in zip(optimizer.param_groups, self._expected)]
        if resumed:  # a plateau scheduler may have lowered them since
            self._planned[: len(earlier)] = map(max, self._planned, earlier)
        self.by_hand = bool(self.timed)  # until the schedule's peak is known
        self._highest: list[float] = []
        self._raised_at = self._rose_at = self._steps = 0
        self._falling = self._may_move = False
        self._on_device = any(isinstance(g.get("lr"), Tensor) and not g["lr"].is_cpu for g in optimizer.param_groups)

    def foresee(self, peak: list[float]) -> None:
        self._planned, self.by_hand = peak, False

    def doubt_the_first_rates(self) -> None:
        """In a plain loop they are first read at a step, when a warm-up by hand has lowered them already."""
        if not self.timed:
            self._may_move = True
            self.by_hand = float(self.optimizer.defaults.get("lr") or 0) not in self._expected

    def resume_from(self, highest: Sequence[float]) -> None:
        self._highest = list(highest)

    def has_moved(self) -> bool:
        return current_rates(self.optimizer) != self._expected

    def note_scaled(self, factor: float) -> None:
        self._planned = [rate * factor for rate in self._planned]
        self._expected, self._highest = current_rates(self.optimizer), []

    def note_step(self, watched: bool) -> None:
        """Reads rates at the first step, and at later ones only where no plan says what they will be."""
        self._steps += 1
        if (self._steps == 1 and not self._steps_by_hand) or (self._may_move and watched):
            self.by_hand |= self.has_moved()
        if self.by_hand and (watched or not self._on_device):
            now = current_rates(self.optimizer)
            before = self._highest + now[len(self._highest) :]
            self._highest = list(map(max, before, now))
            self._raised_at = self._steps if max(now) > max(before) else self._raised_at
            self._rose_at = self._steps if max(now) > max(self._latest) else self._rose_at
            self._falling, self._latest = self._falling or max(now) < 0.98 * max(before), now

    @property
    def values(self) -> list[float]:
        return self._highest if self.by_hand and self._highest else self._planned

    def is_final(self, run_over: bool) -> bool:
        """Whether `values` can no longer rise."""
        if not self.by_hand:
            return self._steps > 0 or run_over
        if self._falling:  # a warm-up by hand may begin below the configured rate
            return self._steps - self._rose_at >= STEPS_WITHOUT_A_RISE
        return run_over and self._steps > 4 and 0 < self._raised_at < self._steps / 2


def foresee(job: Job, all_peaks: Sequence[Peaks]) -> None:
    """Find the peak of each optimizer that has one schedule."""
    plain, limits = [peaks for peaks in all_peaks if len(peaks.timed) == 1], job.limits
    run_lengths = {True: lengths.planned_steps(limits), False: limits.max_epochs or math.inf}
    asked = [(p.timed[0].scheduler, partial(_top, run_lengths[p.timed[0].each_step])) for p in plain]
    for position, top in probe(asked, list[float]).items():
        if top:
            plain[position].foresee(top)


def _top(run_length: float, curve: Curve) -> list[float]:
    step = curves.peak_step(curves.height_of(curve), int(run_length) if 0 < run_length < math.inf else ASSUMED_STEPS)
    return [] if step is None else curve(step)
