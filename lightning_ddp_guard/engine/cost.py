"""The time that the guard takes from the job, counted directly."""

import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence

from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.options import DEFAULT_INTERVAL
from lightning_ddp_guard.engine.schedule import Schedule
from lightning_ddp_guard.taps.tap import Meter


class Cost:
    def __init__(self) -> None:
        self.meter = Meter()
        self._began = time.perf_counter()
        self._audits = 0
        self._last_audit = "", 0.0  # its point and its time
        self._skew = 0.0
        self._batch_audits: deque[float] = deque(maxlen=5)
        self._mark: tuple[int, float] | None = None

    def note_audit(self, point: str, seconds: float) -> None:
        self._audits += point == Point.BATCH
        self._last_audit = point, seconds

    def take_last_audit(self) -> tuple[str, float]:
        last, self._last_audit = self._last_audit, ("", 0.0)
        return last

    def settle(self, last_audits: Sequence[tuple[str, float]]) -> None:
        """On rank 0, with each rank's previous audit.

        The rank that came last was held by the guard alone. What the others spent beyond that, they would
        have waited in their next collective.
        """
        cost = min(seconds for _, seconds in last_audits)
        self._skew += last_audits[0][1] - cost
        if last_audits[0][0] == Point.BATCH:
            self._batch_audits.append(cost)

    def fitting_interval(self, schedule: Schedule, count: int) -> int:
        """On rank 0, at the audit of batch number `count`."""
        outside = time.perf_counter() - self._began - self.meter.spent
        before, self._mark = self._mark, (count, outside)
        if before is None or count < DEFAULT_INTERVAL or count == before[0] or not self._batch_audits:
            return schedule.interval
        batch_seconds = (outside - before[1]) / (count - before[0])
        return schedule.fitting_interval(statistics.median(self._batch_audits), batch_seconds)

    def added_to(self, before: Mapping[str, float], schedule: Schedule) -> dict[str, float]:
        """The report's `cost`, which covers every stage."""
        guard = before.get("guard_seconds", 0) + max(0.0, self.meter.spent - self._skew)
        run = before.get("run_seconds", 0) + time.perf_counter() - self._began
        stretched = schedule.stretches and schedule.interval > DEFAULT_INTERVAL
        return {
            "guard_seconds": round(guard, 4),
            "run_seconds": round(run, 4),
            "audits": before.get("audits", 0) + self._audits,
            "interval": before["interval"] if before.get("interval_stretched") else schedule.interval,
            "interval_stretched": before.get("interval_stretched") or stretched,
            "percent": round(100 * guard / run, 4),
        }
