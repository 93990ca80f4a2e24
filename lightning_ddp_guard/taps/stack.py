"""Reading Python's stack: the user's line, and whether a signal handler is running."""

import functools
import os
import signal
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

PLUMBING = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
PLUMBING |= {"torchmetrics", "lightning_ddp_guard"}
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")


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


def users_line(frames: Iterable[Frame]) -> str:
    """The innermost line outside libraries; failing that, outside torch and Lightning."""
    in_a_library = ""
    for frame in frames:
        if frame.package not in PLUMBING:
            if not frame.code.co_filename.startswith(_LIBRARIES):
                return _shown(frame.code.co_filename, frame.line, frame.code.co_name)
            in_a_library = in_a_library or _shown(frame.code.co_filename, frame.line, frame.code.co_name)
    return in_a_library


def calling_line() -> str:
    """The `users_line` of this call, cheaply enough for every collective."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_plumbing(frame.f_globals.get("__name__")):
        frame = frame.f_back
    code = frame.f_code
    if code.co_filename.startswith(_LIBRARIES) or frame.f_back is None:
        return users_line(outward(frame))
    return _shown(code.co_filename, frame.f_lineno, code.co_name)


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
def _shown(file: str, line: int, function: str) -> str:
    return f"{Path(*Path(file).parts[-2:])}:{line} in {function}"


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
