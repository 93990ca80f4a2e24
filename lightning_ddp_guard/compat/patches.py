"""Temporary changes to other people's objects, all of which can be taken back."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Unavailable(Exception):
    """This version of Lightning or torch lacks a name that a check needs. The check is skipped."""


def private(owner: Any, path: str) -> Any:
    """Follow a dotted path that another version may not have."""
    for name in path.split("."):
        try:
            owner = getattr(owner, name)
        except AttributeError:
            raise Unavailable(f"{type(owner).__name__}.{name} is not in this version") from None
    return owner


class _Wrapped:
    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.__wrapped__ = original  # Lightning's is_overridden looks through this
        self.wrapper: Callable[..., Any] | None = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or pickle of the owner, as in a checkpoint, must hold nothing of this package.
        original: Any = self.__wrapped__
        while isinstance(original, _Wrapped):
            original = original.__wrapped__
        if hasattr(original, "__func__"):
            return functools.partial, (original.__func__, original.__self__)
        return functools.partial, (original,)


class Patches:
    """A set of changes, undone last first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of one object's method to `wrapper(original, *args, **kwargs)`."""
        wrapped = _Wrapped(private(owner, name), wrapper)
        self.defer(lambda: setattr(wrapped, "wrapper", None))  # inert, should someone still hold it
        self.set(owner, name, wrapped)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of an object, a module or a class."""
        store, drop = (setattr, delattr) if isinstance(owner, type) else (_store, _drop)
        before = vars(owner).get(name, _ABSENT)
        store(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # replaced since, by someone whose change must stay
            if before is _ABSENT or (isinstance(before, _Wrapped) and before.wrapper is None):
                drop(owner, name)
            else:
                store(owner, name, before)

        self.defer(restore)

    def defer(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _store(owner: Any, name: str, value: Any) -> None:
    vars(owner)[name] = value


def _drop(owner: Any, name: str) -> None:
    del vars(owner)[name]
