"""What a fit pays once, whatever its length: whole fits on the clock, with nothing left out."""

import statistics
import time

import torch
from torch import nn

from benchmarks import models
from benchmarks.harness import make_trainer, on_ranks, table

ROUNDS = 9


class Waits(nn.Module):
    """As a host does for its GPU. A step that computes drifts by more than what is to be measured."""

    def forward(self, x):
        time.sleep(0.057)
        return x


def with_steps_of_60_ms():
    job = models.tiny()
    job.network.append(Waits())
    return job


def seconds(strategy, make, steps):
    def job():
        trainer, model = make_trainer(strategy, steps), make()
        torch.distributed.init_process_group("gloo", rank=trainer.local_rank, world_size=2)  # this waits at random
        start = time.perf_counter()
        trainer.fit(model)
        return time.perf_counter() - start

    return max(on_ranks(job))


def row(name, make, steps, rounds):
    pairs = [(seconds("ddp", make, steps), seconds("ddp_guard", make, steps)) for _ in range(rounds)]
    stock, guard = map(statistics.median, zip(*pairs))
    return name, f"{stock:.2f} s", f"{guard - stock:+.2f} s", f"{guard / stock:.3f}"


def main():
    jobs = [("1 step", models.tiny, 1, ROUNDS), ("64 steps", models.tiny, 64, ROUNDS)]
    jobs.append(("100 steps of 60 ms", with_steps_of_60_ms, 100, 3))
    table(["A whole fit", "Stock", "The guard adds", "Guard / stock"], (row(*job) for job in jobs))
