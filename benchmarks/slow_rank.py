"""How often `slow-rank` names a rank that is 30% slower, and how often it speaks in a healthy job."""

import os
import random
import time
from contextlib import contextmanager

import torch
from torch import nn

import lightning_ddp_guard as guard
from benchmarks import models
from benchmarks.harness import FORK, make_trainer, on_ranks, table

RUNS, SLOWER, SIDE = 20, 0.3, 28


class Drags(torch.autograd.Function):
    """At the model's input. It takes a share of the time that the forward and backward passes have taken."""

    @staticmethod
    def forward(context, x, share):
        context.share, context.began = share, time.thread_time()
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.share * (time.thread_time() - context.began))
        return gradient, None


class Network(nn.Sequential):
    def __init__(self, share):
        super().__init__(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.scale, self.share = nn.Parameter(torch.ones(())), share

    def forward(self, x):
        return super().forward(Drags.apply(x * self.scale, self.share))


class OnADevice(nn.Linear):
    """It waits as for a GPU, 20 ms give or take 10%."""

    def __init__(self, share):
        super().__init__(3 * SIDE**2, 10)
        self.share = share

    def forward(self, x):
        time.sleep(0.02 * (1 + self.share) * random.SystemRandom().uniform(0.9, 1.1))
        return super().forward(x.flatten(1))


def named(network, steps, slow_rank):
    def job():
        share = SLOWER * (int(os.environ["LOCAL_RANK"]) == slow_rank)
        trainer = make_trainer(guard.DDPGuardStrategy(), steps)
        trainer.fit(models.Job(network(share), (3, SIDE, SIDE), 16))
        return [finding.subject for finding in trainer.strategy.findings if finding.rule == "slow-rank"]

    return on_ranks(job)[0]


def spin():
    while True:
        pass


@contextmanager
def busy_cores():
    burners = [FORK.Process(target=spin, daemon=True) for _ in os.sched_getaffinity(0)]
    for burner in burners:
        burner.start()
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()


def row(name, network, steps):
    found = sum(named(network, steps, run % 2) == [f"rank {run % 2}"] for run in range(RUNS))
    alarms = sum(bool(named(network, steps, None)) for _ in range(RUNS))
    with busy_cores():
        busy = sum(bool(named(network, 40, None)) for _ in range(RUNS))
    return name, *(f"{count} of {RUNS}" for count in (found, alarms, busy))


def main():
    jobs = [("40 steps that wait, as for a GPU", OnADevice, 40), ("130 steps that compute on a CPU core", Network, 130)]
    header = ["Job", f"A rank {SLOWER:.0%} slower is named", "Alarms when healthy", "The same, 40 steps on busy cores"]
    table(header, (row(*job) for job in jobs))
