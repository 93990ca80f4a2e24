"""A scheduler's learning rates at any step, worked out on a stand-in so that the real one is not touched."""

import bisect
import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from lightning_ddp_guard.taps.patches import private

Curve = Callable[[int], list[float]]  # the rate of each group at a step; may raise past the schedule's end

_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_RATE_ATTRIBUTES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr", "eta_min", "warmup_start_lr", "base_values")


def _parts_of(scheduler: object) -> list[LRScheduler]:
    return list(getattr(scheduler, "_schedulers", ()))


def _with_parts(schedulers: Sequence[LRScheduler]) -> Iterator[LRScheduler]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_parts(_parts_of(scheduler))


def runs_users_code(scheduler: LRScheduler) -> bool:
    """Then its curve may be asked for only in a forked copy. torch's own schedules follow from their fields."""
    return any(
        type(part).__module__ != lr_scheduler.__name__
        or any(vars(part).get(name) for name in ("lr_lambdas", "_scale_fn_custom", "get_lr"))
        for part in _with_parts([scheduler])
    )


def curve_of(scheduler: LRScheduler) -> Curve | None:
    """None where the rates depend on more than the step."""
    if parts := _parts_of(scheduler):
        curves = [curve for part in parts if (curve := curve_of(part))]
        if len(curves) < len(parts):
            return None
        if isinstance(scheduler, lr_scheduler.SequentialLR):
            return functools.partial(_in_turn, curves, [0, *scheduler._milestones])
        return functools.partial(_multiplied, curves, [float(rate) for rate in parts[0].base_lrs])
    if not hasattr(scheduler, "base_lrs") or isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts):
        return None
    try:
        return functools.partial(_rates, scheduler, 1.0) if _follows_the_step_alone(scheduler) else None
    except Exception:
        return None


def _follows_the_step_alone(scheduler: LRScheduler) -> bool:
    # One that keeps state, or builds on the current rate, answers differently the second time.
    first = [_rates(scheduler, 1.0, step) for step in (0, 1, 7, 2)]
    if first != [_rates(scheduler, 0.5, step) for step in (2, 7, 1, 0)][::-1]:
        return False
    if not runs_users_code(scheduler) or any(rates != first[0] for rates in first):
        return True
    # One that reads the step from somewhere else looks constant.
    return any(_rates(scheduler, 1.0, step) != first[0] for step in (100, 10**4, 10**6))


def _rates(scheduler: LRScheduler, current: float, step: int) -> list[float]:
    stand_in, optimizer = copy.copy(scheduler), scheduler.optimizer
    groups = [{k: v for k, v in group.items() if k != "params"} | {"lr": current} for group in optimizer.param_groups]
    vars(stand_in).update(
        {name: value.copy() for name, value in vars(scheduler).items() if isinstance(value, list | dict)},
        optimizer=SimpleNamespace(param_groups=groups, defaults=dict(optimizer.defaults)),
        last_epoch=step,
        _step_count=step + 1,
        _get_lr_called_within_step=True,
    )
    closed = "_get_closed_form_lr" in vars(next(cls for cls in type(scheduler).__mro__ if "get_lr" in vars(cls)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [float(rate) for rate in private(stand_in, "_get_closed_form_lr" if closed else "get_lr")()]


def _in_turn(curves: list[Curve], starts: list[int], step: int) -> list[float]:
    index = bisect.bisect_right(starts, step) - 1
    return curves[index](step - starts[index])


def _multiplied(curves: list[Curve], bases: list[float], step: int) -> list[float]:
    columns = zip(*(curve(step) for curve in curves))
    return [base * math.prod(rate / base for rate in rates) if base else 0.0 for base, rates in zip(bases, columns)]


def scale_rates(optimizer: Optimizer, schedulers: Sequence[LRScheduler], factor: float) -> None:
    """Multiply every rate that the optimizer and its schedulers hold, so that the whole curve scales."""
    for group in optimizer.param_groups:
        for key in _RATE_KEYS:
            if group.get(key) is not None:
                group[key] = group[key] * factor
    for scheduler in _with_parts(schedulers):
        for name in _RATE_ATTRIBUTES:
            if (value := vars(scheduler).get(name)) is not None:
                scaled = [rate * factor for rate in value] if isinstance(value, list | tuple) else value * factor
                setattr(scheduler, name, scaled)
