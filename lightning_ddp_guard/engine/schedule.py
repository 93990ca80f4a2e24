"""Which training batches, epochs and evaluations are audited."""

import math

from lightning_ddp_guard.core.options import DEFAULT_INTERVAL

WATCHED_OF_A_WINDOW = 4
ALWAYS_AUDITED = 16  # epochs, and evaluations
COST_TARGET = 0.005  # of the run's time; half the promised 1%, which also has to cover the hooks


class Schedule:
    """Batches 1, 2, 4, ... up to the interval, then every interval. Batches are counted here, not by Lightning.

    Under accumulation an audit waits for its window's optimizer step, and the window's last few batches
    are watched.
    """

    def __init__(self, interval: int | None) -> None:
        self.stretches = interval is None
        self.interval = interval or DEFAULT_INTERVAL
        self.due = 1
        self._passes: dict[str, tuple[int, int]] = {}  # how many began, and the count at the latest audited one

    def plan(self, count: int, until_step: int) -> tuple[bool, bool]:
        """Whether batch number `count` is watched, and whether an audit follows it."""
        if count + until_step < self.due:
            return False, False
        if until_step == 0:
            doubled = 1 << count.bit_length()
            self.due = doubled if doubled < self.interval else (count // self.interval + 1) * self.interval
        return count == 1 or until_step < WATCHED_OF_A_WINDOW, count == 1 or until_step == 0

    def audits_pass(self, kind: str, count: int) -> bool:
        """Whether the epoch or evaluation that begins after `count` batches is audited. Very short ones thin out."""
        number, latest = self._passes.get(kind, (0, 0))
        number += 1
        due = number <= ALWAYS_AUDITED or number.bit_count() == 1 or count - latest >= self.interval
        self._passes[kind] = number, count if due else latest
        return due

    def agree_on(self, interval: int, count: int) -> None:
        if interval != self.interval:
            self.interval, self.due = interval, (count // interval + 1) * interval

    def audit_next_batch(self) -> None:
        self.due = 0

    def fitting_interval(self, audit_seconds: float, batch_seconds: float) -> int:
        """The interval at which audits of this cost stay within the target."""
        if not self.stretches or batch_seconds <= 0 or audit_seconds <= 0.01 * DEFAULT_INTERVAL * batch_seconds:
            return DEFAULT_INTERVAL if self.stretches else self.interval
        return DEFAULT_INTERVAL * math.ceil(audit_seconds / (COST_TARGET * batch_seconds * DEFAULT_INTERVAL))
