"""The ways in which a rank is done with its default process group."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import NoReturn

import torch.distributed as dist

from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.taps.patches import private
from lightning_ddp_guard.taps.tap import Taps

End = Callable[[BaseException | None], None]  # gets what the rank fails with


def before_the_group_is_destroyed(taps: Taps, end: End) -> None:
    """The seams lie inside `destroy_process_group`, which a script may have imported by name."""

    def destroys(default_group: bool) -> None:
        if default_group:
            end(_failure(sys.exc_info()[1]))

    def shuts_down(*_: object) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "destroy_process_group")
        destroys(any(frame.f_locals.get("pg") is dist.group.WORLD for frame in frames))

    if hasattr(dist.ProcessGroup, "shutdown"):  # it comes first, and may wait for the other ranks
        taps.before(dist.ProcessGroup, "shutdown", shuts_down)
    taps.before(dist.distributed_c10d, "_update_default_pg", lambda group: destroys(group is None))


def before_the_process_ends(taps: Taps, end: End) -> None:
    """Ahead of `atexit`, which a forked rank never reaches and in which Python 3.12 starts no thread."""
    contained = taps.add(end)

    def exits() -> None:
        try:
            contained(_failure(sys.exc_info()[1] or getattr(sys, "last_value", None) or _exit_of_a_child()))
        except DDPGuardError:
            _exit_with_failure()

    if threading.current_thread() is threading.main_thread():
        private(threading, "_register_atexit")(exits)
    taps.defer(Finalize(None, exits, exitpriority=100).cancel)
    taps.before(os, "_exit", lambda status: None if status else exits())


def _exit_of_a_child() -> SystemExit | None:
    """From Python 3.12 on, multiprocessing has handled a rank's exception by now."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_bootstrap")
    return next((SystemExit(frame.f_locals.get("exitcode")) for frame in frames), None)


def _failure(error: BaseException | None) -> BaseException | None:
    if not isinstance(error, SystemExit):
        return error
    return (error.__context__ or error) if error.code else None  # torch's spawn turns an exception into an exit


def _exit_with_failure() -> NoReturn:
    """An exception no longer changes the exit code here."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(1)
