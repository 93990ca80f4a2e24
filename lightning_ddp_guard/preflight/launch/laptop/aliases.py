"""Replacing functions under every name that they were imported by."""

import pathlib
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType

Function = Callable[..., object]
_INTERPRETERS_OWN = ("posix", "_io", "importlib._bootstrap_external")


def replace_everywhere(replacements: Mapping[Function, Function]) -> None:
    """A forked child has modules that were imported before any patch."""
    for name, module in list(sys.modules.items()):
        names = {} if name in _INTERPRETERS_OWN else getattr(module, "__dict__", {})
        for alias, value in list(names.items()):
            if type(value) in (FunctionType, BuiltinFunctionType) and value in replacements:
                names[alias] = replacements[value]
    accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10's
    for alias, value in list(vars(accessor).items()) if accessor else ():
        if type(value) is BuiltinFunctionType and value in replacements:
            setattr(accessor, alias, staticmethod(replacements[value]))
