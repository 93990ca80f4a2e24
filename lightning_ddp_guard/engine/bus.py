"""Hands each event to those who listen for its type."""

from collections.abc import Callable
from typing import TypeVar

from lightning_ddp_guard.core.events import Event, OnRequest
from lightning_ddp_guard.taps.tap import Tap, Taps

Heard = TypeVar("Heard", bound=Event)
Provide = Callable[[type[OnRequest], Taps], None]  # has the driver report such events until the taps come off


class EventBus:
    def __init__(self, provide: Provide, taps: Taps) -> None:
        self._provide, self._taps = provide, taps
        self._listeners: dict[type[Event], tuple[Tap[..., None], ...]] = {}
        self._sources: dict[type[Event], Taps] = {}

    def listen(self, kind: type[Heard], handler: Callable[[Heard], None], taps: Taps) -> None:
        """Until `taps` come off."""
        if issubclass(kind, OnRequest) and not self.is_heard(kind):
            self._start_source(kind)
        tap = taps.add(handler)
        self._listeners[kind] = (*self._listeners.get(kind, ()), tap)
        tap.take_off = lambda: self._drop(kind, tap)

    def _start_source(self, kind: type[OnRequest]) -> None:
        if kind not in self._sources:
            self._sources[kind] = self._taps.nested()
        self._sources[kind].remove()  # whatever an attempt that failed has left
        self._provide(kind, self._sources[kind])

    def _drop(self, kind: type[Event], tap: object) -> None:
        self._listeners[kind] = tuple(other for other in self._listeners[kind] if other is not tap)
        if kind in self._sources and not self.is_heard(kind):
            self._sources[kind].remove()

    def is_heard(self, kind: type[Event]) -> bool:
        return bool(self._listeners.get(kind))

    def publish(self, event: Event) -> None:
        Tap.call_each(self._listeners.get(type(event), ()), event)
