"""Reading Python's stack: the user's line, and whether a signal handler is running."""

import functools
import os
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from lightning_ddp_guard.core.line import Line

PLUMBING = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
PLUMBING |= {"torchmetrics", "accelerate", "lightning_ddp_guard"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})
_PYTHONS = (sysconfig.get_path("stdlib"), "<frozen", "<string>")
_LIBRARIES = (*_INSTALLED, *_PYTHONS)
_called_from: dict[int, Line | None] = {}  # by the id of some code, whose own hash is slow


class Frame(NamedTuple):
    module: str
    code: CodeType
    line: int

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def frames_of(steps: Iterable[tuple[FrameType, int]]) -> Iterator[Frame]:
    return (Frame(str(frame.f_globals.get("__name__")), frame.f_code, line) for frame, line in steps)


def outward(frame: FrameType | None = None) -> Iterator[Frame]:
    """Innermost first; by default from the caller."""
    return frames_of(traceback.walk_stack(frame or sys._getframe(1)))


def is_users(module: object, file: str) -> bool:
    """Whether code is the user's own, or at least a library's that is neither plumbing nor Python's."""
    return not _is_plumbing(module) and (file.startswith(_INSTALLED) or not file.startswith(_PYTHONS))


def is_outside_libraries(module: object, file: str) -> bool:
    return not (_is_plumbing(module) or file.startswith(_LIBRARIES))


def users_line(frames: Iterable[Frame]) -> Line | None:
    """The innermost line outside libraries; failing one inside the loop, the innermost of a library's model."""
    in_a_library, callee = None, None
    for frame in frames:
        if frame.package in PLUMBING:
            callee = frame.code
            if in_a_library and callee.co_name == "_run":
                break
        elif is_users(frame.module, frame.code.co_filename):
            if not frame.code.co_filename.startswith(_INSTALLED):
                return _line(frame.code, frame.line, callee)
            in_a_library = in_a_library or _line(frame.code, frame.line, callee)
    return in_a_library


def take_as_called_from_here(code: CodeType) -> Callable[[], object]:
    """Spares the walk through a framework's loop, for code that only that loop calls. Returns what undoes it."""
    _called_from[id(code)] = calling_line()
    return lambda: _called_from.pop(id(code), None)


def calling_line() -> Line | None:
    """The `users_line` of this call, cheaply enough for every collective."""
    inner = frame = sys._getframe()
    while (outer := frame.f_back) is not None and _is_plumbing(frame.f_globals.get("__name__")):
        if id(frame.f_code) in _called_from:
            return _called_from[id(frame.f_code)]
        inner, frame = frame, outer
    if frame.f_code.co_filename.startswith(_LIBRARIES) or _is_plumbing(frame.f_globals.get("__name__")):
        return users_line(outward(inner))
    return _line(frame.f_code, frame.f_lineno, inner.f_code)


def users_traceback(limit: int = 3) -> list[str]:
    """The innermost of the user's own frames that led to this call, as Python prints them."""
    own = [
        (frame, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if is_outside_libraries(frame.f_globals.get("__name__"), frame.f_code.co_filename)
    ]
    return "".join(traceback.StackSummary.extract(frame for frame in reversed(own[:limit])).format()).splitlines()


@functools.lru_cache(1024)
def _is_plumbing(module: object) -> bool:
    return str(module).partition(".")[0] in PLUMBING


def users_path(frames: Iterable[Frame]) -> Iterator[tuple[str, int]]:
    """The file and line of each call outside torch and Lightning, whether or not its caller is compiled."""
    resumed = False
    for frame in frames:
        if frame.package not in PLUMBING:
            if not resumed:  # after a graph break, dynamo goes on with a function in a frame on top of its own
                yield frame.code.co_filename.rpartition(os.sep)[2], frame.line
            resumed = frame.code.co_name.startswith("torch_dynamo_resume_in_")
        elif frame.code.co_name == "training_step":  # below it, ranks may have been launched in different ways
            return


@functools.lru_cache(1024)
def _line_in(file: str, number: int, function: str, callee: str) -> Line:
    return Line(os.path.abspath(file), number, function, callee)


def _line(code: CodeType, number: int, callee: CodeType | None) -> Line:
    # torchmetrics wraps each object's `compute` in a function with a name of its own.
    called = "" if callee is None else "compute" if "compute" in callee.co_freevars else callee.co_name
    return _line_in(code.co_filename, number, code.co_name, called)


def in_signal_handler() -> bool:
    """A pre-emption handler finds each rank somewhere else, and has no time to spare."""
    codes = {code for number in signal.valid_signals() for code in _entry_points(signal.getsignal(number))}
    return any(frame.f_code in codes or _was_given_its_caller(frame) for frame, _ in traceback.walk_stack(None))


def _entry_points(handler: object) -> Iterator[CodeType]:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler):
        code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
        yield from [code] if code else []


def _was_given_its_caller(frame: FrameType) -> bool:
    """For a handler that has unregistered itself. Reading locals keeps them alive, so few frames are asked."""
    arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    likely = any("frame" in name or name.startswith("sig") for name in arguments)
    return likely and frame.f_back is not None and any(frame.f_locals.get(name) is frame.f_back for name in arguments)
