"""Cutting a job short, whatever its own lengths."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_ddp_guard.preflight.record.batches import shapes_in
from lightning_ddp_guard.preflight.record.records import Seat
from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.loaders import Loader, length_of
from lightning_ddp_guard.taps.patches import Call
from lightning_ddp_guard.taps.tap import Taps
from lightning_ddp_guard.taps.training import Run, around_backward

MAX_IDLE_BATCHES = 256  # that no model sees, as when statistics are taken or a whole step is fetched ahead
MAX_BARE_EVALUATIONS = 8  # forward passes in a row that no loader feeds
STEPS_A_BATCH = 2  # that an epoch may take before it is cut, as in a GAN


class Length(NamedTuple):
    epochs: int
    steps: int  # in each
    evaluation_batches: int


SHORTEST = Length(2, 2, 1)
_BY_SECONDS_A_STEP = {0.2: Length(6, 8, 8), 1.0: Length(3, 3, 3), float("inf"): SHORTEST}


class Pace:
    """The slower the first step, the shorter the run. The rank that gets there first decides for all."""

    def __init__(self, seat: Seat, fixed: Length | None = None) -> None:
        self._seat, self._began, self._is_decided = seat, time.monotonic(), fixed is not None
        self.length = fixed or Length(2, 2, 2)

    def step_begins(self) -> None:
        self._began = time.monotonic()

    def step_ended(self) -> None:
        if not self._is_decided:
            seconds = time.monotonic() - self._began
            own, shared = self._seat.file("length"), self._seat.folder / "length"
            own.write_text(json.dumps(next(length for most, length in _BY_SECONDS_A_STEP.items() if seconds <= most)))
            with suppress(FileExistsError):
                os.symlink(own, shared)
            self.length, self._is_decided = Length(*json.loads(shared.read_text())), True


@dataclass
class _Pass:
    name: str  # the same on all ranks
    length: int | None
    forwards: int  # the loop's counts as it began
    backwards: int
    steps: int
    fetched: int = 0
    is_overdue: bool = False


class CutShort(StopIteration):
    pass


class LoopCutter:
    """Ends a plain loop's passes over its loaders early. Their lengths stay as they are, and so does every schedule."""

    def __init__(self, seat: Seat, taps: Taps, pace: Pace, cuts_loaders: bool, finish: Callable[[], NoReturn]) -> None:
        self._seat, self._pace, self._finish = seat, pace, finish
        self._passes: WeakKeyDictionary[object, _Pass] = WeakKeyDictionary()
        self._named: dict[object, int] = {}
        self._depth = self._forwards = self._backwards = self._stepped_at = 0
        self.steps = self.epochs = 0
        self.cut_a_stream = self._is_last_epoch_over = self._is_timing = False
        self._bare: dict[object, tuple[int, object]] = {}  # by model and shapes: its calls, and its latest output
        taps.instead(nn.Module, "__call__", self._runs_module)
        around_backward(taps, self._runs_backward)
        taps.hook(register_optimizer_step_post_hook, self._stepped)
        if cuts_loaders:
            taps.instead(DataLoader, "__iter__", self._iterate)
            taps.instead(_BaseDataLoaderIter, "__next__", self._fetch)

    def _runs_module(self, call: Call, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if self._depth:
            return call(module, *args, **kwargs)
        if torch.is_grad_enabled() and not self._is_timing:
            self._is_timing = True
            self._pace.step_begins()
        self._forwards += 1
        evaluates = not (module.training or torch.is_grad_enabled()) and next(module.parameters(), None) is not None
        key = id(module), tuple(shapes_in((args, kwargs))) if evaluates else ()
        count, output = self._bare.get(key, (0, None))
        if count < MAX_BARE_EVALUATIONS:
            self._depth += 1
            try:
                output = call(module, *args, **kwargs)
            finally:
                self._depth -= 1
        if evaluates:  # such a loop cannot be ended, but it can be made to cost nothing
            self._bare[key] = count + 1, output if count + 1 >= MAX_BARE_EVALUATIONS else None
        return output

    def _runs_backward(self, _: Tensor | None, backward: Run) -> None:
        length = self._pace.length
        without_epochs = self.steps >= length.epochs * length.steps * (STEPS_A_BATCH + 1 if self._named else 1)
        if self._backwards == self._stepped_at and (self._is_last_epoch_over or without_epochs):
            self._finish()
        self._backwards, self._bare = self._backwards + 1, {}

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        if self._backwards > self._stepped_at and any(
            isinstance(p, nn.Parameter) for p in optimizer.param_groups[0]["params"]
        ):
            self.steps, self._stepped_at = self.steps + 1, self._backwards
            self._pace.step_ended()

    def _iterate(self, iterate: Call, loader: Loader) -> object:
        iterator, line = iterate(loader), stack.calling_line()
        self._named[line] = self._named.get(line, 0) + 1
        self._is_last_epoch_over = self.epochs >= self._pace.length.epochs
        if isinstance(iterator, _BaseDataLoaderIter):
            name = f"pass-{line.number if line else 0}-{self._named[line]}"
            self._passes[iterator] = _Pass(name, length_of(loader), self._forwards, self._backwards, self.steps)
            self._seat.file(name).write_text(str(length_of(loader) or 0))
        return iterator

    def _fetch(self, fetch: Call, iterator: object) -> object:
        if (current := self._passes.get(iterator)) is None:
            return fetch(iterator)
        self._bare = {}
        try:
            if self._is_long_enough(current) and not self._outlasts_the_others(current):
                self.cut_a_stream |= current.length is None and self._backwards > current.backwards
                raise CutShort
            current.fetched += 1
            return fetch(iterator)
        except StopIteration:
            self.epochs += self._backwards > current.backwards
            current.backwards = self._backwards + 1  # it is counted once
            raise

    def _is_long_enough(self, current: _Pass) -> bool:
        length = self._pace.length
        if self._backwards > current.backwards:
            return (
                self._backwards == self._stepped_at and min(self.steps - current.steps, current.fetched) >= length.steps
            )
        return current.fetched >= (length.evaluation_batches if self._forwards > current.forwards else MAX_IDLE_BATCHES)

    def _outlasts_the_others(self, current: _Pass) -> bool:
        """By one batch, where its loader is longer than another rank's, so that what follows still happens."""
        was_overdue, current.is_overdue = current.is_overdue, True
        lengths = [int(file.read_text() or 0) for file in self._seat.folder.glob(f"rank*.{current.name}")]
        return not was_overdue and any(0 < length < (current.length or 0) for length in lengths)
