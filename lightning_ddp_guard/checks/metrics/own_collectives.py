"""Whether an evaluation's own code has collectives. They cannot be tried out, so its bytecode is read."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType

from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.collectives import Collective

MAX_FUNCTIONS = 500
MAX_VALUES = 200  # that one function names, or that those hold
_BLOCK = "a block of the guard's"
_NEED_EQUAL_SHAPES = {"all_gather", "all_gather_into_tensor", "all_gather_single", "all_to_all", "reduce_scatter"}
_NEED_EQUAL_CALLS = {"all_reduce", "all_gather_object", "gather_object", "gather_all_tensors", "barrier"}
_NEED_EQUAL_CALLS |= {"broadcast", "broadcast_object_list", "strategy", "compute", _BLOCK}
_TRUSTED = {*stack.PLUMBING, "numpy", "builtins"}

Method = tuple[object, FunctionType]  # with the object whose attributes it may use


class Needs(Frozen):
    """What the collectives in an evaluation need to be equal on all ranks."""

    calls: bool = False
    shapes: bool = False

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(self.calls or other.calls, self.shapes or other.shapes)

    def forbid(self, uneven_batches: bool) -> bool:
        return self.shapes or (uneven_batches and self.calls)


def of_call(call: Collective) -> Needs:
    """Of one that is being issued in an evaluation batch."""
    frames = list(itertools.islice(stack.outward(), 40))
    if any(frame.module.endswith("logger_connector.result") for frame in frames):
        return Needs()  # the repair switches those off
    pads = any("_object" in f.code.co_name or f.package == "torchmetrics" or ".blocks." in f.module for f in frames)
    return Needs(calls=True, shapes=not pads and call.operation in _NEED_EQUAL_SHAPES)


def in_code(job: Job) -> Needs:
    model, stage = job.model, "test" if job.stage == "test" else "validation"
    owners = [model, *job.helpers]
    batch_hooks = (f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end", "on_after_batch_transfer")
    layers = [(layer, "forward") for layer in {type(layer): layer for layer in model.modules()}.values()]
    in_steps = _names([*itertools.product(owners, batch_hooks), *layers])
    at_the_end = _names(itertools.product(owners, (f"on_{stage}_epoch_end", f"on_{stage}_end")))
    syncs_each_step = any(vars(layer).get("dist_sync_on_step") for layer in model.modules())
    return Needs(
        syncs_each_step or bool(in_steps & _NEED_EQUAL_CALLS), bool((in_steps | at_the_end) & _NEED_EQUAL_SHAPES)
    )


def _names(entries: Iterable[tuple[object, str]]) -> set[str]:
    """Every name that these methods use, and that the user's functions which they can reach use in turn."""
    names: set[str] = set()
    seen: set[FunctionType] = set()
    todo = [method for owner, name in entries for method in _methods(owner, [name])]
    while todo and len(seen) < MAX_FUNCTIONS:
        owner, function = todo.pop()
        if _is_trusted(function):  # whatever it was imported as
            names.add(_BLOCK if function.__module__.endswith("blocks.collectives") else function.__name__)
        elif function not in seen:
            seen.add(function)
            used = set(_code_names(function.__code__))
            names |= used
            todo += _reachable(owner, function, used)
    return names


def _is_trusted(defined: FunctionType | type) -> bool:
    return str(defined.__module__).partition(".")[0] in _TRUSTED


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)


def _methods(owner: object, names: Iterable[str]) -> Iterator[Method]:
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    return ((owner, f) for name in names for base in bases for f in _unwrapped(vars(base).get(name)))


def _unwrapped(value: object) -> Iterator[FunctionType]:
    while isinstance(value, FunctionType | staticmethod | classmethod):
        if isinstance(value, FunctionType):
            yield value
        value = getattr(value, "__wrapped__", None)


def _reachable(owner: object, function: FunctionType, used: set[str]) -> Iterator[Method]:
    values = [owner, *(function.__globals__[name] for name in used if name in function.__globals__)]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not bound yet
            values.append(cell.cell_contents)
    visited: set[int] = set()
    for value in itertools.islice(values, MAX_VALUES):
        if id(value) in visited:
            continue
        visited.add(id(value))
        values += _held_by(value, used)
        if isinstance(value, MethodType):
            yield from ((value.__self__, found) for found in _unwrapped(value.__func__))
        elif isinstance(value, FunctionType):
            yield from ((owner, found) for found in _unwrapped(value))
        elif not _is_trusted(value if isinstance(value, type) else type(value)):
            yield from _methods(value, used if value is owner else {*used, "__call__", "forward"})


def _held_by(value: object, used: set[str]) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) in (dict, list, tuple) and isinstance(value, dict | list | tuple):
        return list(filter(callable, itertools.islice(value.values() if isinstance(value, dict) else value, 64)))
    attributes = getattr(value, "__dict__", {})
    children = {} if isinstance(value, ModuleType | type) else attributes.get("_modules", {})
    return [held[name] for name in used for held in (attributes, children) if name in held]
