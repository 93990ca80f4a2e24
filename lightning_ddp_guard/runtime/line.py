"""A connection to the store on which no request can block its caller."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_ddp_guard.compat import process_group

Result = TypeVar("Result")
_PATIENCE_SLICE = 0.05


class StoreLost(Exception):
    """The store's host has gone."""


class GaveUp(Exception):
    """The caller stopped waiting. The request may still be carried out."""


class Line:
    """Requests run in order on one courier thread. Any thread may ask.

    A frozen host blocks a store client for ever, whatever its timeout, and deaf to signals. So only the
    courier touches the client, and callers wait on a lock.
    """

    def __init__(self, store: Any) -> None:
        self._original = store  # on rank 0 this keeps the server alive
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lost = False
        self._courier = threading.Thread(target=self._serve, name="ddp-guard-courier", daemon=True)
        self._courier.start()

    def ask(self, request: Callable[[Any], Result], give_up: Callable[[], bool]) -> Result:
        done, reply = threading.Lock(), list[Result]()
        done.acquire()
        self._requests.put((request, reply, done))
        while not done.acquire(timeout=_PATIENCE_SLICE):
            if give_up():
                raise GaveUp
        if not reply:
            raise StoreLost
        return reply[0]

    def close(self) -> None:
        self._requests.put(None)
        self._courier.join(1)  # a courier held by a frozen host is a daemon, and ends with the process

    def _serve(self) -> None:
        store = None
        while (item := self._requests.get()) is not None:
            request, reply, done = item
            try:
                if not self._lost:  # each failed request prints a C++ stack trace, so one is enough
                    store = store or process_group.own_connection(self._original)
                    reply.append(request(store))
            except Exception:
                self._lost = True
            done.release()
