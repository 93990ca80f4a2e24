"""A connection to the store on which no request can block its caller."""

import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from torch.distributed import Store

from lightning_ddp_guard.taps import process_group

Result = TypeVar("Result")
_PATIENCE_SLICE = 0.05


class StoreLost(Exception):
    """The store's host has gone."""


class GaveUp(Exception):
    """The caller stopped waiting. The request may still be carried out."""


class StoreConnection:
    """Requests run in order on one thread of its own. Any thread may ask.

    A frozen host blocks a store client for ever, whatever its timeout, and deaf to signals. So only that
    thread touches the client, and callers wait on a lock.
    """

    def __init__(self, store: Store) -> None:
        self._original: Store | None = store  # on rank 0 this keeps the server alive
        self._requests: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._own: Store | None = None
        self._lost = False
        self._thread = threading.Thread(target=self._serve, name="ddp-guard-store", daemon=True)
        self._thread.start()

    def ask(self, request: Callable[[Store], Result], give_up: Callable[[], bool]) -> Result:
        done, reply = threading.Lock(), list[Result]()
        done.acquire()

        def serve() -> None:
            try:
                # Each failed request prints a C++ stack trace, so one is enough.
                if self._original is not None and not self._lost:
                    self._own = self._own or process_group.own_connection(self._original)
                    reply.append(request(self._own))
            except Exception:
                self._lost = True
            done.release()

        self._requests.put(serve)
        while not done.acquire(timeout=_PATIENCE_SLICE):
            if give_up():
                raise GaveUp
        if not reply:
            raise StoreLost
        return reply[0]

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join(1)  # one that is held by a frozen host is a daemon, and ends with the process

    def _serve(self) -> None:
        while (serve := self._requests.get()) is not None:
            serve()
        self._own = self._original = None  # a group that is made anew on this port must not find the old server
