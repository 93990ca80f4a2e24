"""Where a rank is: what its main thread notes as it goes, and what its watchdog tells the others."""

import functools
import os
import socket
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, TypedDict

from lightning_ddp_guard.compat.process_group import unfinished_collective

_DEBUGGERS = {"pdb", "bdb", "ipdb", "pudb", "pydevd", "_pydevd_bundle", "debugpy"}
_PLUMBING = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_PLUMBING |= {"torchmetrics", "lightning_ddp_guard"}
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass
class Position:
    """The main thread writes; the watchdog reads. Fields that must agree are written as one tuple."""

    stage: str
    tick: int = 0  # any change is progress
    place: str = "setup"
    batch: int = -1  # within the training epoch or the evaluation
    # The epoch, the training batches begun in this stage, and why this one is the epoch's last, if it is.
    training: tuple[int, int, str] = (0, 0, "")
    backwards: tuple[int, int] = (0, 0)  # that count of batches, and the synced backward passes begun in it
    round: str = ""
    ending: str = ""  # "broken" after a failed collective, "raised" or "finished"

    def move(self, place: str, batch: int | None = None) -> None:
        self.tick += 1
        self.place = place
        if batch is not None:
            self.batch = batch


class Pulse(TypedDict, total=False):
    """A `Position`, and the rest."""

    stage: str
    tick: int
    place: str
    batch: int
    training: tuple[int, int, str]
    backwards: tuple[int, int]
    round: str
    ending: str
    beat: int
    process: tuple[str, int]
    run: str  # rank 0's name for this stage, which keeps its keys apart from any older ones
    notices: list[dict[str, Any]]  # from rank 0
    error: dict[str, Any] | None
    sigterm: bool
    gone: bool  # it will not use the store again
    idle: float  # seconds since a hook ran or a collective began or finished
    # Only for an idle rank:
    collective: dict[str, Any] | None
    line: str
    between_batches: bool
    in_backward: bool
    debugger: bool
    # Added by the reader:
    silent: float  # seconds since the last beat
    state: str  # "dead", "stopped" or "traced", for a silent process on the reader's machine


def whereabouts(thread: int, counts: dict[str, tuple[int, int]], known: Pulse) -> Pulse:
    """What the stack and Flight Recorder say of a thread that has made no progress since `known`."""
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        frames.append((str(frame.f_globals.get("__name__")), frame.f_code, frame.f_lineno))
        frame = frame.f_back
    functions = [code.co_name for _, code, _ in frames]
    in_c10d = [code.co_name for module, code, _ in frames[:3] if module.endswith("distributed_c10d")]
    on_stack = next((name for name in in_c10d if name.startswith(_COLLECTIVES)), "")
    if functions[:1] == ["_distributed_broadcast_coalesced"]:
        on_stack = "broadcast"
    # Frames below fit() do not count: a whole job may run under a debugger.
    inside = frames[: functions.index("_run")] if "_run" in functions else frames
    return {
        # Listing Flight Recorder's entries takes tens of milliseconds, so it is done once.
        "collective": known["collective"] if known and counts else unfinished_collective(counts, on_stack),
        "line": users_line(frames),
        "between_batches": "_broadcast_sigterm_tensor" in functions,
        "in_backward": not counts and functions[:1] in (["_engine_run_backward"], ["backward"]),
        "debugger": any(_DEBUGGERS & set(module.split(".")) for module, _, _ in inside),
    }


def calling_line() -> str:
    stack = traceback.walk_stack(None)
    return users_line([(str(frame.f_globals.get("__name__")), frame.f_code, line) for frame, line in stack])


def users_line(frames: list[tuple[str, CodeType, int]]) -> str:
    """The innermost line outside libraries; failing that, outside torch and Lightning."""
    foreign = [(code, line) for module, code, line in frames if module.partition(".")[0] not in _PLUMBING]
    own = [(code, line) for code, line in foreign if not code.co_filename.startswith((*_LIBRARIES, "<frozen"))]
    short = ((Path(*Path(code.co_filename).parts[-2:]), line, code.co_name) for code, line in own or foreign)
    return next((f"{path}:{line} in {function}" for path, line, function in short), "")


@functools.cache
def _machine() -> str:
    """Equal on two ranks only where they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def this_process() -> tuple[str, int]:
    return _machine(), os.getpid()


def process_state(machine: str, pid: int) -> str:
    if not machine or machine != _machine():
        return ""
    try:
        code = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "dead"
    except OSError:
        return ""
    return {"Z": "dead", "X": "dead", "T": "stopped", "t": "traced"}.get(code, "")


def waits(pulse: Pulse) -> bool:
    """Whether this rank cannot go on until another one does."""
    if pulse.get("ending") == "broken":
        return True
    return bool(pulse.get("round") or pulse.get("collective") or pulse.get("in_backward"))
