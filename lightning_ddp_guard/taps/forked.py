"""Asking what the user's code would do, in a forked copy of this process that cannot change the job."""

import ctypes
import gc
import json
import mmap
import os
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn, TypeVar

import msgspec
import torch

from lightning_ddp_guard.taps import memory

Answer = TypeVar("Answer")


def ask_a_copy(answers: Callable[[], Iterable[Answer]], kind: type[Answer], seconds: float) -> list[Answer]:
    """The plain values that `answers()` gives in time. It may raise or hang; without fork there are none."""
    if not hasattr(os, "fork"):
        return []
    reading, writing = os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the deadline covers
            child = os.fork()
        if child == 0:
            _answer(answers, writing)
    except OSError:  # no memory for the page tables, or no process left
        os.close(reading)
        return []
    finally:
        os.close(writing)
    try:
        return [msgspec.convert(json.loads(line), kind) for line in _read(reading, seconds).split(b"\n")[:-1]]
    finally:
        os.close(reading)
        with suppress(ChildProcessError, ProcessLookupError):  # where the user reaps all children
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _read(pipe: int, seconds: float) -> bytes:
    deadline, text, poll = time.monotonic() + seconds, b"", select.poll()
    poll.register(pipe)
    while (left := deadline - time.monotonic()) > 0 and poll.poll(1000 * left) and (more := os.read(pipe, 1 << 16)):
        text += more
    return text


def _answer(answers: Callable[[], Iterable[Answer]], pipe: int) -> NoReturn:
    try:
        _cut_off(pipe)
        for answer in answers():
            os.write(pipe, json.dumps(msgspec.to_builtins(answer)).encode() + b"\n")
    finally:
        os._exit(0)


def _cut_off(pipe: int) -> None:
    """Whatever the code prints or logs goes nowhere, and it can open or change no file, and no shared memory."""
    import resource

    gc.disable()  # a finaliser could free what the job still uses
    torch.set_num_threads(1)  # the pool's threads did not come along
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    _protect_shared_memory()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor not in (pipe, nowhere):
            os.dup2(nowhere, descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    sys.addaudithook(lambda event, _: os._exit(0) if event.startswith(("os.", "subprocess.")) else None)


def _protect_shared_memory() -> None:
    """A write to it, such as to a `multiprocessing.Value` or its lock, now ends this copy."""
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGSEGV, libc._exit)
    for mapping in memory.mappings():
        if mapping.is_shared:
            libc.mprotect(ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.stop - mapping.start), mmap.PROT_READ)
