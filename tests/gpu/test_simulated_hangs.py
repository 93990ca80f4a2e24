"""Hangs where a collective returns at once, a dead peer goes unnoticed, and Flight Recorder never answers."""

import inspect
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import simulated_gpu as gpu
from support.faults import At, forever
from support.jobs import Classifier
from support.ranks import rank

pytestmark = gpu.needed
BRIEF = {"hang_timeout": 1.5}


def all_ended(run, ranks=(0, 1)):
    return all(run.exit_codes[r] == 1 or run.errors[r] == "DDPGuardError" for r in ranks)


def reduce_alone(loss):
    dist.all_reduce(loss.detach().clone())


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("block", [torch.Tensor.item, torch.Tensor.cpu], ids=["item", "copy"])
def test_a_lone_collective_is_named_by_the_line_that_issued_it(launch, culprit, block):
    class Model(Classifier):
        def training_step(self, batch, index):
            loss = self.loss(batch)
            if (rank(), index) == (culprit, 2):
                reduce_alone(loss)
            return loss

        def on_train_batch_end(self, outputs, *_):
            block(outputs["loss"])

    run = launch(lambda: gpu.fit(Model(), guarded=BRIEF))
    line = inspect.getsourcelines(reduce_alone)[1] + 1
    assert f"hangs.py:{line} in reduce_alone" in run.finding("collective-mismatch")["ranks"][str(culprit)]
    assert all_ended(run)


def test_equal_calls_of_different_sizes_while_the_hosts_run_on_into_an_audit(launch):
    class Model(Classifier):
        def on_train_batch_end(self, outputs, batch, index):
            dist.all_reduce(torch.ones(1 + rank() * (index == 3), device=self.device))

    run = launch(lambda: gpu.fit(Model(), guarded=BRIEF))
    assert "of 2 x float32" in run.finding("collective-mismatch")["ranks"]["1"] and all_ended(run)


def test_a_late_rank_is_no_deadlock(launch):
    late = At("on_train_batch_start", 1, 4, lambda: time.sleep(4))
    run = launch(lambda: gpu.trained(Classifier(), callbacks=[late], guarded=BRIEF)).finished()
    assert [(f["rule"], f["subject"]) for f in run.findings(least="warning")] == [("stalled-rank", "rank 1")]


def test_a_stall_is_ended_on_request(launch):
    stuck = At("on_train_batch_start", 1, 4, forever)
    run = launch(lambda: gpu.fit(Classifier(), callbacks=[stuck], guarded=BRIEF | {"on_hang": "abort"}))
    assert run.finding("stalled-rank")["subject"] == "rank 1" and all_ended(run)


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_of_a_dead_rank_end_by_themselves(launch, victim):
    kill = At("on_train_batch_start", victim, 2, lambda: os.kill(os.getpid(), signal.SIGKILL))
    run = launch(lambda: gpu.fit(Classifier(), callbacks=[kill], guarded=BRIEF), ranks=3)
    assert run.finding("stalled-rank")["message"] == f"Rank {victim} died."
    assert all_ended(run, {0, 1, 2} - {victim})
