"""A child's exception, as what the user needs to know of it."""

import re
import traceback
from pathlib import Path

from lightning_ddp_guard.preflight.launch.cutting import CutShort
from lightning_ddp_guard.preflight.launch.laptop.shapes import NeedsRanks
from lightning_ddp_guard.preflight.record.failure import Failure
from lightning_ddp_guard.preflight.record.records import NotComparable, Seat
from lightning_ddp_guard.taps import process_group, stack

_OF_A_GPU = re.compile(r"cuda|triton|nvcc|nvidia|nvml|cupy|apex|flash_?att|xformers|bitsandbytes|\bgpu", re.IGNORECASE)
_ONLY_ON_A_GPU = (
    "This code needs a real GPU, which cannot be stood in for. On a machine with GPUs, use --accelerator gpu."
)


def failure_from(error: BaseException, seat: Seat, precision_was_changed: bool) -> Failure:
    if isinstance(error, NotComparable):
        return Failure(str(error), not_comparable=True)
    if isinstance(error, NeedsRanks):
        return Failure(str(error), " ", needs_ranks=error.ranks)
    if isinstance(error, SystemExit):
        message = "" if isinstance(error.code, int) else str(error.code)
        return Failure(f"exited with status {1 if message else error.code}", message)
    shown = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parents[2])
    shown.stack[:] = [f for f in shown.stack if not f.filename.startswith(ours) and "runpy" not in f.filename]
    line = stack.users_line(reversed(list(stack.frames_of(traceback.walk_tb(error.__traceback__)))))
    place = f" at {Path(line.file).name}:{line.number}" if line else ""
    innermost = [f"{frame.filename.rpartition('site-packages')[2]} {frame.line}" for frame in shown.stack[-1:]]
    needs_a_gpu = seat.accelerator == "cpu" and _OF_A_GPU.search(" ".join([*shown.format_exception_only(), *innermost]))
    return Failure(
        f"raised {type(error).__name__}{place}",
        "".join(shown.format()) + (_ONLY_ON_A_GPU if needs_a_gpu else ""),
        precision_was_changed=precision_was_changed and not needs_a_gpu,
        was_cut=isinstance(error, CutShort) or isinstance(error.__cause__, CutShort),
        lost_a_peer=process_group.is_broken_connection(error),
        line=line,
    )
