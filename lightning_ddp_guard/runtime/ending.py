"""What happens when an exception ends a stage."""

import time
import traceback
from collections.abc import Callable
from typing import Any

from lightning_ddp_guard.compat import loops, process_group
from lightning_ddp_guard.compat.patches import Patches
from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.core.text import shorten
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.runtime.pulse import users_line
from lightning_ddp_guard.runtime.team import Team
from lightning_ddp_guard.runtime.watchdog import describe

MAX_TRACEBACK = 4000


def share_error(team: Team, error: BaseException) -> DDPGuardError | None:
    """Let the other ranks know, or learn from them. Returns the guard's error where that is the real cause."""
    watchdog, heartbeat = team.watchdog, team.heartbeat
    if isinstance(error, DDPGuardError) or watchdog.triage is None:
        return None
    innocent = process_group.is_broken_connection(error)
    summary = _summary(error, heartbeat.rank)
    heartbeat.extras["error"] = None if innocent else summary
    heartbeat.position.ending = "broken" if innocent else "raised"
    watchdog.poke()
    if summary["exit"]:
        return None
    watchdog.explained.wait(2 * heartbeat.patience + 1)
    first = watchdog.first_error
    if innocent and first and first["loud"] and heartbeat.rank != 0:
        terminal.show(terminal.remark(f"{describe(first)}\nWhat follows on rank {heartbeat.rank} is its effect."))
    elif not innocent and first is None:  # rank 0 could not say it
        terminal.show(terminal.remark(describe(summary)))
    return DDPGuardError(watchdog.fatal) if innocent and watchdog.fatal else None


def _summary(error: BaseException, rank: int) -> dict[str, Any]:
    frames = [(str(f.f_globals.get("__name__")), f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__)]
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__, limit=-8))
    return {
        "rank": rank,
        "type": type(error).__name__,
        "message": shorten(traceback.format_exception_only(error)[-1].partition(": ")[2].strip(), 300),
        "where": users_line(frames[::-1]) or (frames[-1][1].co_name if frames else "an unknown place"),
        "traceback": text[-MAX_TRACEBACK:].rstrip(),
        "exit": not isinstance(error, Exception),
        "time": time.time(),
    }


def skip_exception_checkpoints(trainer: Any) -> None:
    """For this one exception."""
    _around_savers(trainer, lambda original, *args: None, lambda: None)


def after_exception_checkpoints(trainer: Any, act: Callable[[], None]) -> None:
    """They deadlock where one rank alone has raised, so the watchdog must outlive them."""
    _around_savers(trainer, lambda original, *args: original(*args), act)


def _around_savers(trainer: Any, save: Callable[..., None], done: Callable[[], None]) -> None:
    savers, patches = loops.exception_savers(trainer), Patches()
    left = len(savers)

    def wrapper(original: Callable[..., None], *args: Any) -> None:
        nonlocal left
        try:
            save(original, *args)
            left -= 1
        except BaseException:
            left = 0
            raise
        finally:
            if not left:
                patches.undo()
                done()

    for saver in savers:
        patches.wrap(saver, "on_exception", wrapper)
    if not savers:
        done()


def raise_after_teardown(strategy: Any, error: DDPGuardError) -> None:
    """Replace the exception in flight, once every `on_exception` has run and the loggers are closed."""
    patches = Patches()

    def teardown(original: Callable[[], None]) -> None:
        patches.undo()
        original()
        raise error from None

    patches.wrap(strategy, "teardown", teardown)
