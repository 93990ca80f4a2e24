"""Whether an evaluation's own code has collectives. They cannot be tried out, so its bytecode is read."""

from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from lightning_ddp_guard.blocks.collectives import gather, global_mean

MAX_FUNCTIONS = 500
_NEED_EQUAL_SHAPES = {
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_to_all",
    "reduce_scatter",
}
_NEED_EQUAL_CALLS = {"all_reduce", "all_gather_object", "gather_object", "gather_all_tensors", "barrier"}
_NEED_EQUAL_CALLS |= {"broadcast", "broadcast_object_list", "strategy", "compute", "ddp_guard_block"}
_TRUSTED = {
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "torchmetrics",
    "numpy",
    "lightning_ddp_guard",
}


def could_hang(trainer: Any, uneven_batches: bool) -> bool:
    """Whether ranks with unequal numbers of samples, or of batches too, could block each other."""
    module, stage = trainer.lightning_module, "test" if trainer.testing else "validation"
    owners = [module, *trainer.callbacks]
    batch_hooks = (
        f"{stage}_step",
        f"on_{stage}_batch_start",
        f"on_{stage}_batch_end",
        "on_after_batch_transfer",
    )
    layers = [(layer, "forward") for layer in {type(layer): layer for layer in module.modules()}.values()]
    in_steps = _names([*((owner, hook) for owner in owners for hook in batch_hooks), *layers])
    at_the_end = _names((owner, hook) for owner in owners for hook in (f"on_{stage}_epoch_end", f"on_{stage}_end"))
    if (in_steps | at_the_end) & _NEED_EQUAL_SHAPES:
        return True
    syncs_each_step = any(getattr(layer, "dist_sync_on_step", False) for layer in module.modules())
    return uneven_batches and bool(in_steps & _NEED_EQUAL_CALLS or syncs_each_step)


def _names(entries: Iterable[tuple[Any, str]]) -> set[str]:
    """Every name that these methods use, and that the user's functions which they name use in turn."""
    names: set[str] = set()
    seen: set[Any] = set()
    todo = [(owner, function) for owner, name in entries for function in _definitions(type(owner), name)]
    while todo and len(seen) < MAX_FUNCTIONS:
        owner, function = todo.pop()
        if function in (gather, global_mean):
            names.add("ddp_guard_block")
        if function in seen or str(function.__module__).partition(".")[0] in _TRUSTED:
            continue
        seen.add(function)
        used = set(_code_names(function.__code__))
        names |= used
        todo += [(owner, found) for found in _resolve(owner, function, used)]
    return names


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)


def _definitions(cls: type, name: str) -> Iterator[FunctionType]:
    for base in cls.__mro__:
        yield from _functions(vars(base).get(name))


def _functions(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, type):  # an autograd Function, say
        value = vars(value).get("forward")
    while isinstance(value, FunctionType | staticmethod | classmethod):
        if isinstance(value, FunctionType):
            yield value
        value = getattr(value, "__wrapped__", None)


def _resolve(owner: Any, function: FunctionType, used: set[str]) -> Iterator[FunctionType]:
    values = [function.__globals__[name] for name in used if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not bound yet
            continue
    values += [vars(module).get(name) for module in values[:] if isinstance(module, ModuleType) for name in used]
    for value in values:
        yield from _functions(value)
    for name in used:
        yield from _definitions(type(owner), name)
