"""Time as a rank's own work takes it: on the device's clock, or on the host's less the wait for a core."""

import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol
from weakref import finalize

import torch
from torch.utils.data import get_worker_info
from torch.utils.data.dataloader import _DatasetKind

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.taps.patches import Call, private
from lightning_ddp_guard.taps.tap import Taps

_SLOTS = 251  # a prime, for the addresses of datasets


class Moment(Protocol):
    """As a CUDA event is."""

    def elapsed_time(self, later: "Moment", /) -> float: ...  # in milliseconds
    def query(self) -> bool: ...


class RunQueue:
    """How long the thread that made this has been ready to run, and had no core. Only Linux counts that."""

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            finalize(self, os.close, self._file).atexit = False

    def seconds(self) -> float:
        return 0.0 if self._file is None else int(os.pread(self._file, 64, 0).split()[1]) / 1e9

    def own_time(self) -> float:
        """A thread may lose its core between the two readings."""
        while True:
            queued, now = self.seconds(), time.perf_counter()
            if queued == self.seconds():
                return now - queued


class _OnTheHost(float):
    def elapsed_time(self, later: Moment, /) -> float:
        assert isinstance(later, float)
        return 1000 * (later - self)

    def query(self) -> bool:
        return True


def stopwatch(device: torch.device, queue: RunQueue) -> Callable[[], Moment | None]:
    """A host runs ahead of its GPU, so only events tell what that takes. Recording one waits for nothing."""

    def on_the_device() -> Moment | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
        return event  # type: ignore[return-value]

    if device.type not in ("cpu", "cuda"):
        raise Unavailable(f"work on {device.type} cannot be timed without waiting for it")
    return on_the_device if device.type == "cuda" else lambda: _OnTheHost(queue.own_time())


class WorkerPace:
    """The seconds that a loader's worker needs for a batch. Forked workers leave them in memory that is shared."""

    def __init__(self, taps: Taps) -> None:
        self._seconds = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("d")
        taps.around(_DatasetKind, "create_fetcher", self._makes_a_fetcher)

    def of(self, dataset: object) -> float:
        """0 where it is not known."""
        return float(self._seconds[id(dataset) % _SLOTS])

    def _makes_a_fetcher(self, make: Call, /, *args: object, **kwargs: object) -> None:
        if (worker := get_worker_info()) is None:
            return
        fetcher, slot, queue = make(*args, **kwargs), id(worker.dataset) % _SLOTS, RunQueue()
        fetch = private(fetcher, "fetch")

        def timed(indices: object) -> object:
            began = queue.own_time()
            batch = fetch(indices)
            seconds, before = queue.own_time() - began, self._seconds[slot]
            # A batch that takes long, as one that opens the files does, counts for little.
            self._seconds[slot] = min(0.9 * before + 0.1 * seconds, 1.1 * before, 4 * seconds) if before else seconds
            return batch

        vars(fetcher)["fetch"] = timed
