"""The peak and the end of a schedule, found with a few hundred probes however long it is."""

import math
from collections.abc import Callable

from lightning_ddp_guard.compat.schedulers import Curve

GRID = 96
LONGEST = 1 << 26

Height = Callable[[int], float]


def height_of(curve: Curve) -> Height:
    """The largest group's rate; 0 where the schedule has ended or gone below it."""

    def height(step: int) -> float:
        try:
            return max(0.0, *curve(step))
        except Exception:
            return 0.0

    return height


def _grid(stop: int) -> list[int]:
    """Even, and also geometric, for short warm-ups."""
    return sorted({0, *(stop * i // GRID for i in range(GRID + 1)), *(int(stop ** (i / GRID)) for i in range(GRID))})


def peak_step(height: Height, run_length: int) -> int | None:
    """Where the schedule is highest. A warm-up is followed past the end of the run."""
    stop = max(run_length, 2)
    while stop < LONGEST and height(2 * stop) > height(stop) >= height(stop // 2) >= height(0):
        stop *= 2
    if stop >= LONGEST:
        return None
    steps = _grid(2 * stop if height(stop + 1) > height(stop) >= height(0) else stop)
    for _ in range(4):
        best = max(range(len(steps)), key=lambda index: height(steps[index]))
        top, low, high = steps[best], steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        steps = sorted({top, *(low + (high - low) * i // 16 for i in range(17))})
    return top


def decay_length(height: Height, horizon: int) -> int | None:
    """The step at which a smooth decay reaches its floor. None for cycles, staircases and endless decay."""
    steps = _grid(horizon)
    values = [height(step) for step in steps]
    top, floor = max(values), min(values[values.index(max(values)) :])
    near_floor = floor + 0.02 * (top - floor)
    first_top = next(index for index, value in enumerate(values) if value >= top - 0.02 * (top - floor))
    low = next((step for step, value in zip(steps[first_top:], values[first_top:]) if value <= near_floor), None)
    if top == floor or low is None:
        return None
    # The bottom is the first step that the next one does not undercut.
    low = steps[max(steps.index(low) - 1, 0)]
    high = next((step for step in steps if step > low and height(step + 1) >= height(step)), None)
    if high is None:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if height(middle + 1) < height(middle) else (low, middle)
    drop, near = top - height(high), max(1, high // 20)
    before, after = height(high - near) - height(high), height(high + near) - height(high)
    smooth = 1e-5 * drop < before < 0.3 * drop + 2 * drop / high
    rebounds = after > 0.5 * drop * near / high
    return high if smooth and not rebounds and height(high) <= near_floor else None


def is_about(ratio: float, target: float) -> bool:
    return math.isclose(ratio, target, rel_tol=0.15)
