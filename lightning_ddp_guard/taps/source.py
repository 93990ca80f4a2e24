"""Reading the user's source, to say where a finding lies. None of it runs, and it is read only once there is one."""

import ast
import functools
import inspect
import linecache
import os
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import NamedTuple

from torch import nn

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.taps import stack

_BUILDERS = ("__init__", "setup", "configure_model")
_GROWERS = ("append", "extend", "update")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Function(NamedTuple):
    file: str
    tree: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.Module

    @property
    def name(self) -> str:
        return getattr(self.tree, "name", "")

    def line(self, node: ast.AST | None = None) -> Line:
        return Line(self.file, getattr(node or self.tree, "lineno", 1), self.name)

    def nodes(self) -> list[ast.stmt | ast.expr]:
        """In the order of the text."""
        found = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt | ast.expr))
        return sorted(found, key=lambda node: (node.lineno, node.col_offset))

    def calls(self, *names: str) -> list[ast.Call]:
        return [node for node in self.nodes() if isinstance(node, ast.Call) and name_of(node.func) in names]


@functools.lru_cache(64)
def _parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse(text) if (text := "".join(linecache.getlines(file))) else None
    except (SyntaxError, ValueError):  # edited since it was imported
        return None


def module_at(line: Line | None) -> Function | None:
    return Function(line.file, module) if line and (module := _parsed(line.file)) else None


@functools.lru_cache(1024)
def function_at(line: Line | None) -> Function | None:
    """The innermost function around a line, or else its module."""
    if line is None or (module := module_at(line)) is None:
        return None
    around = [node for node in ast.walk(module.tree) if isinstance(node, _DEFINITIONS) and spans(node, line.number)]
    return Function(line.file, max(around, key=lambda node: node.lineno)) if around else module


def spans(node: ast.stmt | ast.expr, number: int) -> bool:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return first <= number <= (node.end_lineno or first)


def call_at(line: Line | None) -> ast.Call | None:
    """The call of the line's callee that the line is part of."""
    function = function_at(line)
    return next((c for c in function.calls(line.callee) if spans(c, line.number)), None) if line and function else None


def methods(owner: object, *names: str) -> Iterator[Function]:
    """Those that the user wrote, of an object's class and its bases: the named ones in that order, or all."""
    defined = [(name, value) for cls in type(owner).__mro__ for name, value in vars(cls).items()]
    chosen = (
        [value for wanted in names for name, value in defined if name == wanted] if names else [v for _, v in defined]
    )
    for value in chosen:
        function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
        if isinstance(function, FunctionType) and stack.is_users(function.__module__, function.__code__.co_filename):
            code = function.__code__
            if found := function_at(Line(os.path.abspath(code.co_filename), code.co_firstlineno)):
                yield found


def definition(owner: object, *names: str) -> Line | None:
    return next((function.line() for function in methods(owner, *names)), None)


def first(functions: Iterable[Function], wanted: Callable[[ast.AST], bool]) -> Line | None:
    return next((function.line(node) for function in functions for node in function.nodes() if wanted(node)), None)


def within(definition: Line | None, wanted: Callable[[ast.AST], bool]) -> Line | None:
    """The first such line of the function that is defined there, or else that line itself."""
    function = function_at(definition)
    is_defined_there = function is not None and function.line() == definition
    return (first([function], wanted) if function and is_defined_there else None) or definition


def own_words(node: ast.AST) -> set[str]:
    """Of a call: its function's name and its keywords."""
    if not isinstance(node, ast.Call):
        return set()
    return {name_of(node.func).rstrip("_"), *(keyword.arg or "" for keyword in node.keywords)}


def name_of(node: ast.AST) -> str:
    """The last name of `a`, `a.b` or `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def mentions(node: ast.AST, *names: str) -> bool:
    return any(name_of(part) in names for part in ast.walk(node))


def targets(node: ast.AST) -> list[ast.expr]:
    """What a statement assigns to, or a call changes in place."""
    if isinstance(node, ast.Assign):
        return [part for t in node.targets for part in (t.elts if isinstance(t, ast.Tuple | ast.List) else [t])]
    if isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr):
        return [node.target]
    if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        in_place = method.attr in _GROWERS or (method.attr.endswith("_") and method.attr[-2:] != "__")
        return [method.value] if in_place and method.attr != "requires_grad_" else []
    return []


def path_of(node: ast.AST) -> list[str]:
    """The names of `self.bank.keys[i].data`, without its indices and calls."""
    if isinstance(node, ast.Subscript | ast.Starred):
        return path_of(node.value)
    if isinstance(node, ast.Call):
        return path_of(node.func)
    return [*path_of(node.value), node.attr] if isinstance(node, ast.Attribute) else [name_of(node)]


def writes(node: ast.AST, attribute: str) -> bool:
    return any(attribute in path_of(target)[1:] for target in targets(node))


def _holders(model: nn.Module, name: str) -> list[tuple[nn.Module, list[str]]]:
    """The modules on the way to a qualified name, innermost first, each with the rest of that name."""
    found, module, parts = [], model, name.split(".")
    for depth, part in enumerate(parts):
        found.append((module, [rest for rest in parts[depth:] if not rest.isdigit()]))
        if (child := module._modules.get(part)) is None:
            break
        module = child
    return [(module, rest) for module, rest in reversed(found) if rest]


def creation(model: nn.Module, name: str) -> Line | None:
    """The user's line that makes a tensor or module, or the nearest module around it."""

    def makes(attribute: str, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and name_of(node.func).startswith(("register_", "add_module")) and node.args:
            return isinstance(node.args[0], ast.Constant) and node.args[0].value == attribute
        return isinstance(node, ast.Assign | ast.AnnAssign) and attribute in map(name_of, targets(node))

    lines = (
        first([*methods(module, *_BUILDERS), *methods(module)], functools.partial(makes, rest[0]))
        for module, rest in _holders(model, name)
    )
    return next(filter(None, lines), None)


def later_write(model: nn.Module, name: str) -> Line | None:
    """The user's line that changes a tensor once it is made."""

    def changes(path: list[str], node: ast.AST) -> bool:
        return all(writes(node, attribute) for attribute in path)

    lines = (
        first((f for f in methods(module) if f.name not in _BUILDERS), functools.partial(changes, rest))
        for module, rest in _holders(model, name)
    )
    return next(filter(None, lines), None)
