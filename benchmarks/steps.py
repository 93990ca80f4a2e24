"""Added time a step. Whole runs are noisy, so the sides alternate, and stock is also held against stock."""

import itertools
import statistics
import time

import lightning.pytorch as pl
from lightning.pytorch.callbacks.spike import SpikeDetection

from benchmarks import models
from benchmarks.harness import make_trainer, on_ranks, seconds_in_guard, table

WARM_UP = 65  # past the doubling audits, so that every 100 steps hold exactly one
JOBS = [
    ("ResNet-18", models.resnet18, 100, 2),
    ("Transformer", models.transformer, 100, 2),
    ("Tiny", models.tiny, 1000, 3),
]


class Clock(pl.Callback):
    def __init__(self):
        self.marks = []

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step >= WARM_UP:
            self.marks.append((time.perf_counter(), seconds_in_guard(trainer)))


def timed(make, steps, side):
    """Seconds a step, those inside the guard, and the median of those, which is a batch between audits."""

    def job():
        clock = Clock()
        extra = [SpikeDetection(atol=1e9)] if side == "spike" else []
        make_trainer("ddp_guard" if side == "guard" else "ddp", WARM_UP + steps + 1, [clock, *extra]).fit(make())
        wall, guard = zip(*clock.marks)
        typical = statistics.median(after - before for before, after in itertools.pairwise(guard))
        return (wall[-1] - wall[0]) / steps, (guard[-1] - guard[0]) / steps, typical

    # The rank that spent least in the guard is the one that waited for no other.
    return min(on_ranks(job), key=lambda result: result[1])


def row(name, make, steps, rounds):
    sides = ["guard", "spike"] if name == "Tiny" else ["guard"]
    runs = {side: [] for side in ("stock", *sides)}
    for side in ["stock", *[*sides, "stock"] * rounds]:
        runs[side].append(timed(make, steps, side))
    stock = [run[0] for run in runs["stock"]]
    around = [(before + after) / 2 for before, after in itertools.pairwise(stock)]

    def ratio(side):
        return (
            f"{statistics.median(run[0] / base for run, base in zip(runs[side], around)):.3f}" if side in runs else ""
        )

    inside, typical = (statistics.median(run[column] for run in runs["guard"]) for column in (1, 2))
    noise = sorted(after / before for before, after in itertools.pairwise(stock))
    step = statistics.median(stock)
    figures = f"{step * 1e3:.1f} ms", f"{inside / step:.2%}", f"{typical * 1e6:.0f} µs"
    return name, *figures, ratio("guard"), f"{noise[0]:.3f} to {noise[-1]:.3f}", ratio("spike")


def main():
    header = ["Model", "Stock step", "Counted in the guard", "A batch between audits"]
    table([*header, "Guard / stock", "Stock / stock", "SpikeDetection / stock"], (row(*job) for job in JOBS))
