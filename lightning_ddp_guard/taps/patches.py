"""Changing an attribute of someone else's object, module or class, so that it can be taken back in any order."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.taps import compiler

Call = Callable[..., object]
Layer = Callable[..., object]  # takes the call that it wraps, and then that call's arguments
_ABSENT = object()


def private(owner: object, path: str) -> Any:
    """Follow a dotted path that another version may not have."""
    for name in path.split("."):
        try:
            owner = getattr(owner, name)
        except AttributeError:
            raise Unavailable(f"{type(owner).__name__}.{name} is not in this version") from None
    return owner


def replace(owner: object, name: str, value: object) -> Callable[[], None]:
    """Set an attribute, past any `__setattr__`. Returns what restores it."""
    before = vars(owner).get(name, _ABSENT)
    _store(owner, name, value)

    def restore() -> None:
        if vars(owner).get(name, _ABSENT) is value:  # else it was replaced since, by someone whose change must stay
            _store(owner, name, before)

    return restore


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    restore = replace(owner, name, value)
    try:
        yield
    finally:
        restore()


def _store(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


class Patch:
    """Stands in for one method, and runs any number of layers around it, the latest outermost."""

    def __init__(self, owner: object, name: str) -> None:
        self.__wrapped__: Call = private(owner, name)  # Lightning's is_overridden looks through this
        self._original = self.__wrapped__
        if isinstance(owner, type) and name not in vars(owner):  # others may patch the base class meanwhile
            self._original = lambda this, *args, **kwargs: getattr(super(owner, this), name)(*args, **kwargs)
        self._layers: list[tuple[Layer, bool]] = []
        self._call, self._breaks_graphs = self._original, False
        self._uncompiled = compiler.uncompiled(lambda *args, **kwargs: self._call(*args, **kwargs))
        self._stand_in: Call = self._as_function() if isinstance(owner, type) else self
        self._restore = replace(owner, name, self._stand_in)

    @classmethod
    def on(cls, owner: object, name: str) -> "Patch":
        current = vars(owner).get(name)
        patch = current if isinstance(current, Patch) else getattr(current, "ddp_guard_patch", None)
        return patch if isinstance(patch, Patch) and patch._stand_in is current and patch._layers else cls(owner, name)

    def add(self, layer: Layer, in_compiled_code: bool = True) -> Callable[[], None]:
        """Returns what takes the layer off. To run in compiled code, a layer has to break the graph."""
        entry = layer, in_compiled_code

        def remove() -> None:
            self._set_layers([other for other in self._layers if other is not entry])
            if not self._layers:
                self._restore()

        self._set_layers([*self._layers, entry])
        return remove

    def _set_layers(self, layers: list[tuple[Layer, bool]]) -> None:
        call = self._original
        for layer, _ in layers:
            call = functools.partial(layer, call)
        self._layers, self._call, self._breaks_graphs = layers, call, any(breaks for _, breaks in layers)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            return self._call(*args, **kwargs)
        if self._breaks_graphs and compiler.may_break_graph():
            return self._uncompiled(*args, **kwargs)
        return self._original(*args, **kwargs)

    def _as_function(self) -> Call:
        """On a class it must bind like a method, and dynamo accepts nothing but a function there."""

        def method(*args: object, **kwargs: object) -> object:
            return self(*args, **kwargs) if torch.compiler.is_compiling() else self._call(*args, **kwargs)

        functools.update_wrapper(method, self.__wrapped__)
        # Findings name what the user's line called, and read that from the stack.
        method.__code__ = method.__code__.replace(co_name=method.__name__)
        method.ddp_guard_patch = self  # type: ignore[attr-defined]
        return method

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A copy or pickle of the owner must hold nothing of this package.
        original = self.__wrapped__
        if hasattr(original, "__func__") and hasattr(original, "__self__"):
            return functools.partial, (original.__func__, original.__self__)
        return functools.partial, (original,)
