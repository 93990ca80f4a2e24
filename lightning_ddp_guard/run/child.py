"""Runs a command as if this process were not in between: it gets the input, the output and the signals."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from lightning_ddp_guard.report import terminal

NOT_STARTED = 127
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Its exit code, or minus the signal that ended it."""
    children: list[subprocess.Popen[bytes]] = []
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if not children:
            early.append(number)
        elif not _came_from_the_keyboard(number):
            children[0].send_signal(number)

    for number in (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command then inherits
            signal.signal(number, pass_on)
    try:
        children.append(subprocess.Popen(command, env=environment, close_fds=False))
    except OSError as error:
        hint = f" For a script, write: -- python {command[0]}" if command[0].endswith(".py") else ""
        terminal.show(terminal.remark(f"cannot run {command[0]}: {error.strerror}.{hint}"))
        return NOT_STARTED
    for number in early:
        children[0].send_signal(number)
    return children[0].wait()


def _came_from_the_keyboard(number: int) -> bool:
    """A terminal sends those to the command too, and a second Ctrl-C means "do not clean up" to many."""
    if signal.Signals(number).name in ("SIGINT", "SIGQUIT"):
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as keyboard:
            return os.tcgetpgrp(keyboard.fileno()) == os.getpgrp()
    return os.name == "nt"


def leave_as(code: int) -> int:
    """Die of the signal that the command died of, which a shell or a scheduler tells from an exit code."""
    if code < 0:
        sys.stderr.flush()
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
