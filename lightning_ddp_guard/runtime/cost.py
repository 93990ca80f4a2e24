"""The time that the guard takes from the job, counted directly."""

import statistics
import time
from collections import deque
from typing import Any

from lightning_ddp_guard.core.options import DEFAULT_INTERVAL
from lightning_ddp_guard.runtime.schedule import Schedule


class Meter:
    """`with meter:` counts main-thread time inside the guard; nested blocks count once."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.spent = 0.0
        self.audits = 0
        self.last_audit: tuple[str, float] = ("", 0.0)  # its point and its time
        self._skew = 0.0
        self._depth = 0
        self._entered = 0.0
        self._batch_audits: deque[float] = deque(maxlen=5)
        self._mark: tuple[int, float] | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._entered = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.spent += time.perf_counter() - self._entered

    def settle(self, last_audits: list[tuple[str, float]]) -> None:
        """On rank 0, with each rank's previous audit.

        The rank that came last was held by the guard alone. What the others spent beyond that, they would
        have waited in their next collective.
        """
        cost = min(seconds for _, seconds in last_audits)
        self._skew += last_audits[0][1] - cost
        if last_audits[0][0] == "batch":
            self._batch_audits.append(cost)

    def fitting_interval(self, schedule: Schedule, count: int) -> int:
        """On rank 0, at the audit of batch number `count`."""
        outside = time.perf_counter() - self.began - self.spent
        before, self._mark = self._mark, (count, outside)
        if before is None or count < DEFAULT_INTERVAL or count == before[0] or not self._batch_audits:
            return schedule.interval
        batch_seconds = (outside - before[1]) / (count - before[0])
        return schedule.fitting_interval(statistics.median(self._batch_audits), batch_seconds)

    def totals(self, schedule: Schedule) -> dict[str, Any]:
        return {
            "guard_seconds": max(0.0, self.spent - self._skew),
            "run_seconds": time.perf_counter() - self.began,
            "audits": self.audits,
            "interval": schedule.interval,
            "interval_stretched": schedule.stretches and schedule.interval > DEFAULT_INTERVAL,
        }
