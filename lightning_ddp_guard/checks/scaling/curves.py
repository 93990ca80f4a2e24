"""The peak and the end of a schedule, found with a few hundred probes however long it is."""

from collections.abc import Callable

from lightning_ddp_guard.taps.schedulers import Curve

GRID = 96
LONGEST_WARM_UP = 1 << 17  # steps, or many times the run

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
    """Where the schedule is highest. A warm-up is followed past the end of the run; None for one that goes on."""
    stop, limit = max(run_length, 2), max(LONGEST_WARM_UP, 8 * run_length)
    while stop < limit and height(2 * stop) > height(stop) >= height(stop // 2) >= height(0):
        stop *= 2
    if stop >= limit:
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
    top = max(values)
    floor = min(values[values.index(top) :])
    margin = 0.02 * (top - floor)
    start = next(index for index, value in enumerate(values) if value >= top - margin)
    low = next(index for index in range(start, len(steps)) if values[index] <= floor + margin)
    if top == floor or (end := _bottom(height, steps[max(low - 1, 0) :])) is None or height(end) > floor + margin:
        return None
    return (
        end if _falls_at_every_step(height, steps[values.index(top)], end) and _ends_gently(height, top, end) else None
    )


def _bottom(height: Height, steps: list[int]) -> int | None:
    """The first step that the next one does not undercut."""
    low, high = steps[0], next((step for step in steps[1:] if height(step + 1) >= height(step)), None)
    while high is not None and high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if height(middle + 1) < height(middle) else (low, middle)
    return high


def _falls_at_every_step(height: Height, start: int, end: int) -> bool:
    """Looked at just before the end, since a plateau may come first."""
    return end - start > 2 and all(height(step + 1) < height(step) for step in range(max(start, end - 4), end))


def _ends_gently(height: Height, top: float, end: int) -> bool:
    drop, near = top - height(end), max(1, end // 20)
    before, after = height(end - near) - height(end), height(end + near) - height(end)
    return 1e-5 * drop < before < 0.3 * drop + 2 * drop / end and after <= 0.5 * drop * near / end
