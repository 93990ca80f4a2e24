"""The peak rate of each parameter group: as planned, or as seen where the user sets rates by hand."""

import math
from typing import Any

from lightning_ddp_guard.checks.scaling import curves
from lightning_ddp_guard.compat import loops, schedulers

ASSUMED_STEPS = 10_000


def _current(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


class Peaks:
    """Of one optimizer. Made as `configure_optimizers` left it, before a checkpoint is restored."""

    def __init__(self, trainer: Any, optimizer: Any) -> None:
        self._trainer, self.optimizer = trainer, optimizer
        self._configured = _current(optimizer)
        self._expected: list[float] = []  # at the first step, if nothing sets rates by hand
        self._highest: list[float] = []
        self._raised_at = self._steps = 0
        self._falling = False
        self.planned: list[float] = []
        self.by_hand = False

    @property
    def schedulers(self) -> list[Any]:
        return [c.scheduler for c in self._configs()]

    def _configs(self) -> list[Any]:
        return [c for c in self._trainer.lr_scheduler_configs if c.scheduler.optimizer is self.optimizer]

    def note_restored(self, saved: list[float] | None, resumed: bool) -> None:
        """Before the first epoch's hooks. A checkpoint, or the rate finder, may have replaced the rates."""
        now = _current(self.optimizer)
        groups = self.optimizer.param_groups
        starts = [float(group.get("initial_lr") or rate) for group, rate in zip(groups, now)]
        if resumed:  # a plateau scheduler may have lowered them since
            starts = [max(pair) for pair in zip(starts, saved or self._configured)] + starts[len(saved or now) :]
        self.planned, self._expected = starts, now
        timed = [config for config in self._configs() if not config.reduce_on_plateau]
        planned = self._top_of(timed[0]) if len(timed) == 1 else None
        self.planned = planned or starts
        self.by_hand = bool(timed) and planned is None
        self._highest = list(saved or []) if resumed else []

    def _top_of(self, config: Any) -> list[float] | None:
        if (curve := schedulers.curve_of(config.scheduler)) is None:
            return None
        length = loops.planned_steps(self._trainer) if config.interval == "step" else self._trainer.max_epochs
        top = curves.peak_step(curves.height_of(curve), int(length) if 0 < (length or 0) < math.inf else ASSUMED_STEPS)
        return None if top is None else curve(top)

    def has_moved(self) -> bool:
        return _current(self.optimizer) != self._expected

    def scale(self, factor: float) -> None:
        schedulers.scale_rates(self.optimizer, self.schedulers, factor)
        self.planned = [rate * factor for rate in self.planned]
        self._expected = _current(self.optimizer)
        self._highest = []

    def note_step(self) -> None:
        """Reads rates at the first step, and at later ones only where no plan says what they will be."""
        self._steps += 1
        if self._steps == 1 and not self.schedulers_step_by_hand():
            self.by_hand |= self.has_moved()
        if self.by_hand:
            now = _current(self.optimizer)
            before = self._highest + now[len(self._highest) :]
            self._highest = [max(pair) for pair in zip(before, now)]
            self._raised_at = self._steps if max(now) > max(before) else self._raised_at
            self._falling |= max(now) < 0.98 * max(before)

    def schedulers_step_by_hand(self) -> bool:
        return bool(self._configs()) and not self._trainer.lightning_module.automatic_optimization

    @property
    def values(self) -> list[float]:
        return self._highest if self.by_hand and self._highest else self.planned

    def is_final(self, run_over: bool) -> bool:
        """Whether `values` can no longer rise."""
        if not self.by_hand:
            return self._steps > 0 or run_over
        return self._falling or (
            run_over and self._steps > 4 and self._raised_at < self._steps / 2 and self._raised_at > 0
        )
