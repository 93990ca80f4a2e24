"""The run's size against what was asked for, and its length against its window and its schedules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_ddp_guard.checks.scaling import rules
from lightning_ddp_guard.checks.scaling.rules import ScheduleLengthMismatch, ShortAccumulationWindow, WrongWorldSize
from lightning_ddp_guard.core.judge import Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Record


class Processes(Record):
    data_shards: int
    devices: int
    nodes: int
    lone_copies: int = 0  # that a launcher started, of which this is one
    variable: str = ""  # that says so


@judges(Processes, WrongWorldSize)
def judge_processes(records: Sequence[Processes], settings: Settings) -> Outcomes:
    if len(records) < (first := records[0]).data_shards:
        yield rules.wrong_world_size(len(records), first.devices, first.nodes)
    elif first.lone_copies:
        yield rules.lone_copies(first.lone_copies, first.variable)


class Window(Record):
    batches: int  # of an epoch
    accumulation: int
    epoch_is_cut: bool


@judges(Window, ShortAccumulationWindow)
def judge_window(records: Sequence[Window], settings: Settings) -> Outcomes:
    if (first := records[0]).batches % first.accumulation:
        yield rules.short_window(first.batches, first.accumulation, first.epoch_is_cut)


class ScheduleLength(NamedTuple):
    name: str
    length: int | None  # None for a cycle, a staircase or an endless decay
    steps: float  # that the run gives it


class ScheduleLengths(Record):
    schedules: Sequence[ScheduleLength] = ()  # from rank 0
    accumulation: int = 1
    resumed: bool = False
    epoch_is_cut: bool = False


@judges(ScheduleLengths, ScheduleLengthMismatch)
def judge_schedules(records: Sequence[ScheduleLengths], settings: Settings) -> Outcomes:
    first, world = records[0], len(records)
    if first.epoch_is_cut:
        yield Undecided(ScheduleLengthMismatch, "the epoch is cut by limit_train_batches")
    elif not first.schedules:
        yield Undecided(ScheduleLengthMismatch, "no schedule with a known length steps with the optimizer")
    longer = [world, world * first.accumulation]
    ratios = longer if first.resumed else [*longer, *(1 / ratio for ratio in longer)]  # it may have got more epochs
    for name, length, steps in first.schedules:
        if length and any(math.isclose(length / steps, ratio, rel_tol=0.15) for ratio in ratios):
            yield rules.schedule_length(name, length, round(steps), world)
