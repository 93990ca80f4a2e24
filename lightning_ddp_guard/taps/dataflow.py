"""Where a value comes from, as far as the user's source shows."""

import ast
from collections.abc import Callable, Iterator, Sequence

from lightning_ddp_guard.taps import source
from lightning_ddp_guard.taps.source import Function

MAX_VISITS = 400
Wanted = Callable[[Function, ast.Call], bool]


class Trace:
    """Follows a value back through assignments, attributes and helper methods, and stops at the wanted calls."""

    def __init__(self, owners: Sequence[object], key: str, wanted: Wanted) -> None:
        """`owners` may be `self` in the code. `key` picks the entry of any dict on the way."""
        self._owners, self._key, self._wanted = owners, key, wanted
        self._visited: set[int] = set()
        self.found = False  # a wanted call
        self.data = False  # a hook's argument, or the model's output
        self.unknown = False  # something that the source does not explain

    def follow(self, function: Function, node: ast.AST) -> "Trace":
        if id(node) in self._visited:
            return self
        self._visited.add(id(node))
        if len(self._visited) > MAX_VISITS:
            self.unknown = True
        elif isinstance(node, ast.Call) and self._wanted(function, node):
            self.found = True
        else:
            for where, part in list(self._parts(function, node)):
                self.follow(where, part)
        return self

    def _parts(self, function: Function, node: ast.AST) -> Iterator[tuple[Function, ast.AST]]:
        if isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and source.name_of(node.value) == "self"):
            yield from self._values_of(function, node)
        elif (entries := _entries(node)) is not None:
            chosen = [
                value for key, value in entries if key and (key in self._key.split("/") or self._key.endswith(key))
            ]
            self.unknown |= not chosen and bool(entries)
            yield from ((function, value) for value in chosen[:1])
        elif isinstance(node, ast.Call):
            yield from self._inputs_of(function, node)
        else:
            self.unknown |= isinstance(node, ast.BinOp) and isinstance(node.right, ast.Constant)  # it may undo a sum
            yield from (
                (function, child) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.JoinedStr)
            )

    def _inputs_of(self, function: Function, call: ast.Call) -> Iterator[tuple[Function, ast.AST]]:
        path, arguments = source.path_of(call.func), [*call.args, *(keyword.value for keyword in call.keywords)]
        yield from ((function, argument) for argument in arguments)
        helpers = (
            [m for owner in self._owners for m in source.methods(owner, path[-1])] if path[:-1] == ["self"] else []
        )
        for helper in helpers[:1]:
            yield from ((helper, node.value) for node in helper.nodes() if isinstance(node, ast.Return) and node.value)
        if path == ["self"]:
            self.data = True
        elif (
            isinstance(call.func, ast.Attribute)
            and not helpers
            and not (arguments and _is_global(function, call.func.value))
        ):
            yield function, call.func.value
        elif not arguments and not helpers:
            self.unknown = True

    def _values_of(self, function: Function, node: ast.Name | ast.Attribute) -> Iterator[tuple[Function, ast.AST]]:
        """Back to the latest assignment in this function; failing one, an attribute's in every method."""
        text = ast.unparse(node)
        for earlier in reversed([other for other in function.nodes() if (other.end_lineno or 0) < node.lineno]):
            if isinstance(earlier, ast.Call) and earlier.args and ast.unparse(earlier.args[0]) == text:
                if self._wanted(function, earlier):  # it works in place
                    self.found = True
                    return
            yield from ((function, value) for value in self._written(earlier, text))
            if isinstance(earlier, ast.Assign | ast.AnnAssign) and text in map(ast.unparse, source.targets(earlier)):
                return
        if isinstance(node, ast.Attribute):
            methods = [method for owner in self._owners for method in source.methods(owner)]
            values = [(m, value) for m in methods for other in m.nodes() for value in self._written(other, text)]
            self.unknown |= not values
            yield from values
        elif loops := [part.iter for part in _loops(function) if source.mentions(part.target, text)]:
            yield function, loops[0]
        else:
            is_hook = function.name.startswith("on_") or function.name.endswith("_step")
            is_argument = any(
                isinstance(part, ast.arg) and part.arg == text != "self" for part in ast.walk(function.tree)
            )
            self.data |= is_hook and is_argument
            self.unknown |= not (is_hook and is_argument)

    def _written(self, node: ast.AST, text: str) -> list[ast.expr]:
        for target in source.targets(node):
            if isinstance(target, ast.Subscript) and ast.unparse(target.value) == text:
                key = target.slice.value if isinstance(target.slice, ast.Constant) else None
                if isinstance(key, str) and not self._key.endswith(key):
                    continue
            elif ast.unparse(target) != text:
                continue
            value = getattr(node, "value", None)
            return list(node.args) if isinstance(node, ast.Call) else [value] if value else []
        return []


def _entries(node: ast.AST) -> list[tuple[str, ast.expr]] | None:
    """Of a dict that is written out. A key that is not plain text is empty."""
    if isinstance(node, ast.Dict):
        keys = [key.values[-1] if isinstance(key, ast.JoinedStr) and key.values else key for key in node.keys]
        return [
            (str(key.value) if isinstance(key, ast.Constant) else "", value) for key, value in zip(keys, node.values)
        ]
    is_dict = isinstance(node, ast.Call) and source.name_of(node.func) == "dict" and not node.args
    return (
        [(entry.arg or "", entry.value) for entry in node.keywords] if isinstance(node, ast.Call) and is_dict else None
    )


def _loops(function: Function) -> Iterator[ast.For | ast.comprehension]:
    return (node for node in ast.walk(function.tree) if isinstance(node, ast.For | ast.comprehension))


def _is_global(function: Function, node: ast.AST) -> bool:
    """Such as the module in `torch.tensor(...)`."""
    bound = (
        part
        for part in ast.walk(function.tree)
        if isinstance(part, ast.arg) or isinstance(getattr(part, "ctx", None), ast.Store)
    )
    names = {part.arg if isinstance(part, ast.arg) else source.name_of(part) for part in bound}
    return isinstance(node, ast.Name) and node.id not in names
