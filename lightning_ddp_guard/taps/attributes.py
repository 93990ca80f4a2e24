"""Watching plain attributes. These taps lie on classes, so a copy, a pickle or a script of the object meets nothing."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from lightning_ddp_guard.taps.tap import Taps


class _WrittenAttribute:
    """A descriptor that leaves the value where it is, in each instance's `__dict__`."""

    def __init__(self, name: str, note: Callable[[object, object], object]) -> None:
        self._name, self._note = name, note

    def __set__(self, instance: object, value: object) -> None:
        if not torch.compiler.is_compiling():
            self._note(instance, value)
        instance.__dict__[self._name] = value


def tap_writes(taps: Taps, cls: type, name: str, note: Callable[[object, object], None]) -> None:
    """Tell `note` of the instance and the value, before it is stored. Reads cost nothing more."""
    if not hasattr(cls, name):
        taps.replace(cls, name, _WrittenAttribute(name, taps.add(note)))


class _ReadAttribute:
    def __init__(self, name: str, note: Callable[[object], object]) -> None:
        self._name, self._note = name, note

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None or self._name not in instance.__dict__:
            raise AttributeError(self._name)
        if not torch.compiler.is_compiling():
            self._note(instance)
        return instance.__dict__[self._name]

    def __set__(self, instance: object, value: object) -> None:
        instance.__dict__[self._name] = value

    def __delete__(self, instance: object) -> None:
        if self._name not in instance.__dict__:
            raise AttributeError(self._name)
        del instance.__dict__[self._name]


def tap_reads(taps: Taps, attributes: Mapping[str, nn.Module], note: Callable[[str], None]) -> None:
    """Tell `note` when one of these plain attributes is read. Each qualified name comes with its module."""
    names = {(id(module), name.rpartition(".")[2]): name for name, module in attributes.items()}

    def read(attribute: str) -> Callable[[object], object]:
        return taps.add(lambda module: note(names[key]) if (key := (id(module), attribute)) in names else None)

    for name, module in attributes.items():
        attribute = name.rpartition(".")[2]
        if not any(attribute in vars(cls) for cls in type(module).__mro__):
            taps.replace(type(module), attribute, _ReadAttribute(attribute, read(attribute)))
