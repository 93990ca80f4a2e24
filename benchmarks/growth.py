"""Jobs that are large in a way that the guard's cost must not follow: the CPU time of a whole fit, against stock."""

import gc
import os
import statistics
import time

from benchmarks import models
from benchmarks.harness import make_trainer, side_by_side, table

ROUNDS = 3
JOBS = [  # with their optimizer steps
    ("2,000 epochs of 2 batches", lambda: models.tiny(samples=32), 4000),
    ("The same, each with a validation that logs its loss", models.Validated, 4000),
    ("500 optimizers, 100 batches", models.ManyOptimizers, 500 * 100),
    ("A million file names, 2,000 batches", models.million_files, 2000),
    ("16 batches", models.tiny, 16),
    ("16 batches, with 500 optimizers", models.ManyOptimizers, 500 * 16),
    ("16 batches, with a million file names", models.million_files, 16),
]


def cpu_seconds(make, steps):
    """Of both ranks and all their threads, for each side. The sides run at once, so the machine's drift is shared."""

    def job(strategy):
        cores = sorted(os.sched_getaffinity(0))  # left to the scheduler, one side may get a better place than the other
        os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"]) % len(cores)]])
        model = make()
        gc.collect()  # one full collection is due after the imports, and would land on one side's clock
        start = time.process_time()
        make_trainer(strategy, steps, max_epochs=-1).fit(model)
        return time.process_time() - start

    return [sum(ranks) for ranks in side_by_side([lambda: job("ddp"), lambda: job("ddp_guard")])]


def row(name, make, steps):
    rounds = [cpu_seconds(make, steps) for _ in range(ROUNDS)]
    low, middle, high = sorted(guard / stock for stock, guard in rounds)
    return (
        name,
        *(f"{statistics.median(side):.2f} s" for side in zip(*rounds)),
        f"{middle:.2f} ({low:.2f} to {high:.2f})",
    )


def main():
    table(["Job", "Stock", "Guard", "Guard / stock"], (row(*job) for job in JOBS))
