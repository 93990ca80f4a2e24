"""A scheduler's rates at any step, worked out on a stand-in so that the real one is not touched."""

import bisect
import copy
import dis
import functools
import math
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.optim import lr_scheduler

Curve = Callable[[int], list[float]]  # the rate of each group at a step; may raise past the schedule's end

_WRITES = {"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR"}
_IMPURE_NAMES = {"next", "append", "pop", "random", "rand", "uniform", "print", "log_metrics", "info"}
_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_RATE_ATTRIBUTES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr", "eta_min", "warmup_start_lr", "base_values")


def parts_of(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def curve_of(scheduler: Any) -> Curve | None:
    """None where the rates depend on more than the step, or working them out could have side effects."""
    if parts := parts_of(scheduler):
        curves = [curve for part in parts if (curve := curve_of(part))]
        if len(curves) < len(parts):
            return None
        if isinstance(scheduler, lr_scheduler.SequentialLR):
            return functools.partial(_in_turn, curves, [0, *scheduler._milestones])
        return functools.partial(_multiplied, curves, [float(rate) for rate in parts[0].base_lrs])
    functions = getattr(scheduler, "lr_lambdas", ())
    if not hasattr(scheduler, "base_lrs") or not hasattr(scheduler, "get_lr") or not all(map(_is_pure, functions)):
        return None
    if isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts):
        return None
    try:
        if any(_rates(scheduler, step, 1.0) != _rates(scheduler, step, 0.5) for step in (1, 2)):
            return None  # recursive: it builds on the current rate
        if functions and len({tuple(_rates(scheduler, step, 1.0)) for step in (0, 1, 7, 100, 10**4, 10**6)}) == 1:
            return None  # it reads the step from somewhere else
    except Exception:
        return None
    return lambda step: _rates(scheduler, step, 1.0)


def _is_pure(function: Any) -> bool:
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None or _IMPURE_NAMES & set(code.co_names):
        return False
    own = code.co_cellvars  # writes to these stay inside the call
    return not any(i.opname in _WRITES and i.argval not in own for i in dis.get_instructions(code))


def _rates(scheduler: Any, step: int, current: float) -> list[float]:
    stand_in = copy.copy(scheduler)
    vars(stand_in).update({k: v.copy() for k, v in vars(scheduler).items() if isinstance(v, list | dict)})
    groups = [{k: v for k, v in g.items() if k != "params"} | {"lr": current} for g in scheduler.optimizer.param_groups]
    stand_in.optimizer = SimpleNamespace(param_groups=groups, defaults=dict(scheduler.optimizer.defaults))
    stand_in.last_epoch, stand_in._step_count, stand_in._get_lr_called_within_step = step, step + 1, True
    closed = next(cls for cls in type(scheduler).__mro__ if "get_lr" in vars(cls))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rates = stand_in._get_closed_form_lr() if "_get_closed_form_lr" in vars(closed) else stand_in.get_lr()
    return [float(rate) for rate in rates]


def _in_turn(curves: list[Curve], starts: list[int], step: int) -> list[float]:
    index = bisect.bisect_right(starts, step) - 1
    return curves[index](step - starts[index])


def _multiplied(curves: list[Curve], bases: list[float], step: int) -> list[float]:
    columns = zip(*(curve(step) for curve in curves))
    return [base * math.prod(rate / base for rate in rates) if base else 0.0 for base, rates in zip(bases, columns)]


def scale_rates(optimizer: Any, schedulers: list[Any], factor: float) -> None:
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


def _with_parts(schedulers: list[Any]) -> list[Any]:
    return [found for scheduler in schedulers for found in (scheduler, *_with_parts(parts_of(scheduler)))]
