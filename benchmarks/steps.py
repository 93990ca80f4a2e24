"""Added time a step. A machine's speed drifts, so all sides run at once and take turns of a few steps."""

import functools
import gc
import itertools
import os
import statistics
import threading
import time
from typing import NamedTuple

import lightning.pytorch as pl
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks.spike import SpikeDetection
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import models
from benchmarks.harness import FORK, make_trainer, seconds_in_guard, side_by_side, table
from lightning_ddp_guard import watching
from lightning_ddp_guard.frameworks.trainer.driver import RUNNING
from lightning_ddp_guard.taps.patches import Patch
from lightning_ddp_guard.taps.tap import Meter, Taps

WARM_UP = 65  # past the doubling audits, so that every 100 steps hold exactly one
ROUNDS = 3
RANKS = 2
GUARDED = ("guard", "counted")  # counting everything costs time, so that has a side of its own
JOBS = [  # with the steps measured, and the steps of a turn
    ("ResNet-18", models.resnet18, 100, 2),
    ("Transformer", models.transformer, 100, 4),
    ("Tiny", models.tiny, 2000, 20),
]


class Timing(NamedTuple):
    step: float
    inside: float  # the guard's part of a step
    between_audits: float  # its part of the median step
    threads: float  # its threads' share of a core


class Turns:
    def __init__(self, sides):
        self.everyone = FORK.Barrier(sides * RANKS)
        self._may_run = [[FORK.Semaphore(int(side == 0)) for _ in range(RANKS)] for side in range(sides)]

    def take(self, side, rank):
        self._may_run[side][rank].acquire()

    def pass_on(self, side, rank):
        self._may_run[(side + 1) % len(self._may_run)][rank].release()


class Clock(pl.Callback):
    """Counts the time of its own side's turns."""

    def __init__(self, turns, side, steps, turn):
        self.turns, self.side, self.steps, self.turn = turns, side, steps, turn
        self.seconds, self.in_guard, self.ends = 0.0, [], []

    def on_train_batch_start(self, trainer, *_):
        self.tick(trainer.global_step, trainer.global_rank, seconds_in_guard(trainer))

    def tick(self, step, rank, in_guard):
        done = step - WARM_UP
        if done < 0:
            return
        if done == 0:
            gc.collect()  # one full collection is due after the imports, and would land on one side's clock
        self.in_guard.append(in_guard)
        if done > 0 and done % self.turn == 0:
            self.seconds += time.perf_counter() - self.began
            self.turns.pass_on(self.side, rank)
        if done in (0, self.steps):
            self.turns.everyone.wait()
            self.ends.append((time.perf_counter(), seconds_in_guard_threads()))
        if done < self.steps and done % self.turn == 0:
            self.turns.take(self.side, rank)
            self.began = time.perf_counter()

    def timing(self):
        inside = [after - before for before, after in itertools.pairwise(self.in_guard)]
        wall, threads = (last - first for first, last in zip(*self.ends))
        return Timing(self.seconds / self.steps, statistics.mean(inside), statistics.median(inside), threads / wall)


def seconds_in_guard_threads():
    threads = [thread for thread in threading.enumerate() if thread.name in ("ddp-guard-watchdog", "ddp-guard-store")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def count_the_wrappers_too(meter):
    """The guard's own meter starts inside a tap. This starts it where the job calls a patch or a hook."""

    def counted(call):
        def from_the_start(*args, **kwargs):
            own, outer = meter(), meter().running_since
            own.running_since = outer or time.perf_counter()
            try:
                return call(*args, **kwargs)
            finally:
                outer or own.stop()

        return from_the_start

    def set_layers(patch, layers, usual=Patch._set_layers):
        original = vars(patch).setdefault("bare", patch._original)
        patch._original = lambda *args, **kwargs: (
            meter().uncounted(original, *args, **kwargs) if meter().running_since else original(*args, **kwargs)
        )
        usual(patch, layers)

    def hook(taps, register, *args, usual=Taps.hook, **kwargs):
        usual(taps, lambda function: register(counted(function)), *args, **kwargs)

    Patch.__call__, Patch._set_layers, Taps.hook = counted(Patch.__call__), set_layers, hook


def in_a_trainer(module, name, clock, steps):
    if name == "counted":
        idle = Meter()
        count_the_wrappers_too(lambda: RUNNING[trainer].stage.cost.meter if trainer in RUNNING else idle)
    extra = [SpikeDetection(atol=1e9)] if name == "spike" else []
    trainer = make_trainer("ddp_guard" if name in GUARDED else "ddp", steps, [clock, *extra])
    trainer.fit(module)


def in_a_plain_loop(module, name, clock, steps):
    if name == "counted":
        idle = Meter()
        count_the_wrappers_too(lambda: watching.session.meter if watching.session else idle)
    if name in GUARDED:
        watching.watch()
    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=RANKS)
    model, optimizer = DistributedDataParallel(module.network), module.configure_optimizers()
    meter = watching.session.meter if name in GUARDED else Meter()
    loader = DataLoader(module.data, module.batch, sampler=DistributedSampler(module.data), collate_fn=tuple)
    for step, (inputs, labels) in enumerate(itertools.islice(loader, steps)):
        clock.tick(step, dist.get_rank(), meter.spent)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def one_round(loop, make, steps, turn, names):
    turns = Turns(len(names))

    def job(side, name):
        clock = Clock(turns, side, steps, turn)
        loop(make(), name, clock, WARM_UP + steps + 1)
        return clock.timing()

    sides = side_by_side([functools.partial(job, *side) for side in enumerate(names)], RANKS)
    # The rank that spent least in the guard is the one that waited for no other.
    return {name: min(ranks, key=lambda timing: timing.inside) for name, ranks in zip(names, sides)}


def row(model, make, steps, turn, loop=in_a_trainer):
    names = ["stock", "guard", "counted", "stock again", *(["spike"] if model == "Tiny" else [])]
    rounds = [one_round(loop, make, steps, turn, names) for _ in range(ROUNDS)]

    def against_stock(name):
        if name not in names:
            return ""
        ratios = sorted(timings[name].step / timings["stock"].step for timings in rounds)
        return f"{statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"

    step = statistics.median(timings["stock"].step for timings in rounds)
    guard = Timing(*map(statistics.median, zip(*(timings["counted"] for timings in rounds))))
    counted = f"{guard.inside / step:.2%}", f"{guard.threads:.2%}", f"{guard.between_audits * 1e6:.0f} µs"
    return model, f"{step * 1e3:.1f} ms", *counted, *map(against_stock, ("guard", "stock again", "spike"))


def main():
    header = ["Model", "Stock step", "Counted in the guard", "Its threads", "A batch between audits"]
    plain = [(f"{model}, plain loop", *rest, in_a_plain_loop) for model, *rest in (JOBS[0], JOBS[2])]
    rows = (row(*job) for job in (*JOBS, *plain))
    table([*header, "Guard / stock", "Stock / stock", "SpikeDetection / stock"], rows)
