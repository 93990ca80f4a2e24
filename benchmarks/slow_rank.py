"""How often `slow-rank` names a rank that is 30% slower, and how often it speaks in a healthy job."""

import os
import time
from contextlib import contextmanager

import torch
from torch import nn

import lightning_ddp_guard as guard
from benchmarks import models
from benchmarks.harness import FORK, make_trainer, on_ranks, table

RUNS, STEPS, SLOWER = 20, 48, 0.3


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


def named(slow_rank):
    def job():
        share = SLOWER * (int(os.environ["LOCAL_RANK"]) == slow_rank)
        trainer = make_trainer(guard.DDPGuardStrategy(), STEPS)
        trainer.fit(models.Job(Network(share), (3, 48, 48), 16))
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


def main():
    found = sum(named(run % 2) == [f"rank {run % 2}"] for run in range(RUNS))
    alarms = sum(bool(named(None)) for _ in range(RUNS))
    with busy_cores():
        busy = sum(bool(named(None)) for _ in range(RUNS))
    rows = [(f"One rank {SLOWER:.0%} slower", found), ("Healthy", alarms), ("Healthy, with every core kept busy", busy)]
    table([f"Job of {STEPS} steps", f"Runs of {RUNS} with a finding"], rows)
