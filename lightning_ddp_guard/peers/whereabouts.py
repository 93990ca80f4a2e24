"""What can be seen of a rank from outside its main thread: its stack, and its process."""

import functools
import os
import socket
import sys
from pathlib import Path

from lightning_ddp_guard.core.status import PendingCollective, Whereabouts
from lightning_ddp_guard.taps import collective_log, stack
from lightning_ddp_guard.taps.collective_log import CollectiveLog
from lightning_ddp_guard.taps.stack import Frame

_DEBUGGERS = {"pdb", "bdb", "ipdb", "pudb", "pydevd", "_pydevd_bundle", "debugpy"}
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter", "send", "recv")


def whereabouts(thread: int, log: CollectiveLog, known: Whereabouts | None) -> Whereabouts:
    """Of a thread that has made no progress since `known`."""
    innermost = sys._current_frames().get(thread)
    frames = list(stack.outward(innermost)) if innermost else []
    functions = [frame.code.co_name for frame in frames]
    recorded = bool(collective_log.gloo_counts())
    # Frames below fit() do not count: a whole job may run under a debugger.
    inside = frames[: functions.index("_run")] if "_run" in functions else frames
    return Whereabouts(
        collective=known.collective if known and recorded else collective_log.unfinished_on_gloo() or _on_stack(frames),
        line=stack.users_line(frames),
        between_batches="_broadcast_sigterm_tensor" in functions,
        in_backward=not recorded and functions[:1] in (["_engine_run_backward"], ["backward"]),
        in_logging=any(frame.module.endswith("logger_connector.result") for frame in frames),
        debugger=any(_DEBUGGERS & set(frame.module.split(".")) for frame in inside),
        issued=known.issued if known else log.issued(),
    )


def _on_stack(frames: list[Frame]) -> PendingCollective | None:
    frames = [frame for frame in frames if frame.package != "lightning_ddp_guard"]
    if frames and frames[0].code.co_name == "_distributed_broadcast_coalesced":
        return PendingCollective("", "broadcast")
    names = (frame.code.co_name for frame in frames[:3] if frame.module.endswith("distributed_c10d"))
    return next((PendingCollective("", name) for name in names if name.startswith(_COLLECTIVES)), None)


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
