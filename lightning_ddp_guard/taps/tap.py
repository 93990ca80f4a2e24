"""`Tap`: the one way in which the guard's code gets to run inside a job."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from types import TracebackType
from typing import Generic, ParamSpec, Protocol, TypeVar

import torch

from lightning_ddp_guard.taps import compiler, patches
from lightning_ddp_guard.taps.patches import Call, Patch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Heard = TypeVar("Heard")


class Meter:
    """The time spent inside the guard. The outermost tap starts and stops it."""

    def __init__(self) -> None:
        self.spent = 0.0
        self.running_since: float | None = None

    def stop(self) -> None:
        since, self.running_since = self.running_since, None
        if since is not None:
            self.spent += perf_counter() - since

    def uncounted(self, call: Call, /, *args: object, **kwargs: object) -> object:
        """Run the job's own code from inside a tap."""
        self.stop()
        try:
            return call(*args, **kwargs)
        finally:
            self.running_since = perf_counter()


@dataclass
class Account:
    """Whom a tap's time and errors are put down to."""

    meter: Meter
    on_error: Callable[[Exception], None]  # raises again what is the job's own to get
    silenced: bool = False


class Tap(Generic[Arguments, Result]):
    """One hook or patch. Called, it is timed; an error goes to its account, and the call then gives None."""

    def __init__(self, account: Account, act: Callable[Arguments, Result]) -> None:
        self._account, self._act = account, act
        self._active = True
        self.take_off: Callable[[], object] = lambda: None

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        account, meter = self._account, self._account.meter
        if not self._active or account.silenced:
            return None
        if outermost := meter.running_since is None:
            meter.running_since = perf_counter()
        try:
            return self._act(*args, **kwargs)
        except Exception as error:
            account.on_error(error)
            return None
        finally:
            if outermost and (since := meter.running_since) is not None:  # `meter.stop()`, without its call
                meter.spent, meter.running_since = meter.spent + perf_counter() - since, None

    @staticmethod
    def call_each(taps: Iterable["Tap[[Heard], None]"], argument: Heard) -> None:
        """From inside a tap, whose meter is running. This is on every batch's path, where each call counts."""
        for tap in taps:
            if tap._active and not tap._account.silenced:
                try:
                    tap._act(argument)
                except Exception as error:
                    tap._account.on_error(error)

    def remove(self) -> None:
        """Whoever still holds the tap can call it, to no effect."""
        if self._active:
            self._active = False
            self.take_off()


class _JobsCall:
    """The call that a tap wraps. Whatever the tap does, it is made once, and its exception is the job's."""

    def __init__(self, meter: Meter, call: Call) -> None:
        self._meter, self._call = meter, call
        self.made = False
        self.result: object = None
        self.error: Exception | None = None
        self.frames: TracebackType | None = None  # from the call down, without the tap's own

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self.made = True
        try:
            self.result = self._meter.uncounted(self._call, *args, **kwargs)
        except Exception as error:
            self.error, self.frames = error, error.__traceback__
            raise
        return self.result


class _Handle(Protocol):
    def remove(self) -> None: ...


class Taps:
    """Taps that come off together, the latest first. The set can then be used again."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self._undo: list[Callable[[], object]] = []
        self._nested: list[Taps] = []

    def nested(self, account: Account | None = None) -> "Taps":
        """A set with a shorter life, which ends with this one at the latest."""
        self._nested.append(inner := Taps(account or self.account))
        return inner

    def contain(self, act: Callable[Arguments, Result]) -> Tap[Arguments, Result]:
        """For code that needs no taking off, since what calls it is dropped."""
        return Tap(self.account, act)

    def add(self, act: Callable[Arguments, Result]) -> Tap[Arguments, Result]:
        tap = Tap(self.account, act)
        self.defer(tap.remove)
        return tap

    def hook(
        self,
        register: Callable[[Callable[..., None]], _Handle],
        act: Callable[..., None],
        in_compiled_code: bool = True,
    ) -> None:
        """Through one of torch's `register_...` functions."""
        tap = self.add(act)
        uncompiled = compiler.uncompiled(lambda *args: tap(*args))

        def hook(*args: object) -> None:
            if not torch.compiler.is_compiling():
                tap(*args)
            elif in_compiled_code and compiler.may_break_graph():
                uncompiled(*args)

        tap.take_off = register(hook).remove

    def before(self, owner: object, name: str, act: Callable[..., None], in_compiled_code: bool = True) -> None:
        """`act` gets the method's arguments; on a class, the instance comes first."""

        def layer(call: Call, /, *args: object, **kwargs: object) -> object:
            tap(*args, **kwargs)
            return call(*args, **kwargs)

        tap = self.add(act)
        tap.take_off = Patch.on(owner, name).add(layer, in_compiled_code)

    def after(self, owner: object, name: str, act: Callable[..., None]) -> None:
        def layer(call: Call, /, *args: object, **kwargs: object) -> object:
            result = call(*args, **kwargs)
            tap(*args, **kwargs)
            return result

        tap = self.add(act)
        tap.take_off = Patch.on(owner, name).add(layer)

    def around(self, owner: object, name: str, act: Callable[..., object]) -> None:
        """`act` gets the method and then its arguments, and calls it once. The job gets what the method gave."""

        def contained(jobs_call: _JobsCall, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            try:
                act(jobs_call, *args, **kwargs)
            except Exception as error:
                if error is not jobs_call.error:
                    raise

        def layer(call: Call, /, *args: object, **kwargs: object) -> object:
            tap(jobs_call := _JobsCall(self.account.meter, call), args, kwargs)
            if jobs_call.error is not None:
                try:
                    raise jobs_call.error.with_traceback(jobs_call.frames)
                finally:
                    jobs_call.error = jobs_call.frames = None  # a cycle would keep the step's tensors alive
            return jobs_call.result if jobs_call.made else call(*args, **kwargs)

        tap = self.add(contained)
        tap.take_off = Patch.on(owner, name).add(layer)

    def instead(self, owner: object, name: str, act: Callable[..., object]) -> None:
        """`act` runs in the method's place, gets it first, and answers for its result and its exceptions."""
        self.defer(Patch.on(owner, name).add(act))

    def replace(self, owner: object, name: str, value: object) -> None:
        self.defer(patches.replace(owner, name, value))

    def defer(self, undo: Callable[..., object], *args: object) -> None:
        self._undo.append(functools.partial(undo, *args) if args else undo)

    def remove(self) -> None:
        for inner in self._nested:
            inner.remove()
        while self._undo:
            try:
                self._undo.pop()()
            except Exception as error:  # the rest must still come off
                self.account.on_error(error)


def strict_taps() -> Taps:
    """For a process of the guard's own, whose errors are not to be contained."""

    def raise_again(error: Exception) -> None:
        raise error

    return Taps(Account(Meter(), raise_again))
