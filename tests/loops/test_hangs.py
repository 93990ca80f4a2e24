"""Plain loops that would hang, and waits that are legal."""

import time

import pytest
import torch
import torch.distributed as dist
from support.jobs import Rows
from support.loops import epochs_of, loss_of, loud, net, sgd, sharded, step, train, watched, wrapped
from support.ranks import rank, source_at
from torch import nn
from torch.utils.data import DataLoader


def hung(launch, script, **options):
    run = launch(watched(script, hang_timeout=1, **options))
    assert all(error or code for error, code in zip(run.errors, run.exit_codes)), run.logs
    return run


def test_a_collective_on_one_rank(launch):
    def script():
        model = wrapped()
        optimizer = sgd(model)
        for count, batch in enumerate(epochs_of(sharded())):
            step(optimizer, loss_of(model, batch))
            if rank() == 0 and count == 4:
                dist.barrier()

    run = hung(launch, script)
    assert loud(run) == {"collective-mismatch"} and source_at(run.finding("collective-mismatch")) == "dist.barrier()"


def test_a_deadlock_before_any_model(launch):
    def script():
        if rank() == 0:
            dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(5), 0)

    assert source_at(hung(launch, script).finding("collective-mismatch")) == "dist.all_reduce(torch.ones(3))"


@pytest.mark.parametrize("then", [dist.barrier, dist.destroy_process_group, list])
def test_a_loader_that_runs_out_on_one_rank(launch, then):
    def script():
        train(loader=DataLoader(Rows(24 + 16 * rank(), first=100 * rank()), 8), epochs=1)
        then()

    run = launch(watched(script, hang_timeout=1))
    assert loud(run) == {"uneven-batches"} and "after 3 batches" in run.finding("uneven-batches")["fix"]


def test_one_rank_leaves_the_loop(launch):
    def script():
        model = wrapped()
        optimizer = sgd(model)
        for count, batch in enumerate(epochs_of(sharded())):
            step(optimizer, loss_of(model, batch))
            if rank() == 1 and count == 2:
                break

    assert loud(launch(watched(script, hang_timeout=1))) == {"rank-local-stop"}


def test_a_branch_that_one_rank_skips_in_the_second_of_two_models(launch):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()
            self.extra = nn.Linear(4, 4)

        def forward(self, x):
            return self.extra(self.net(x)) if rank() == 0 else self.net(x)

    def script():
        head, body = wrapped(nn.Linear(4, 4)), wrapped(Branching())
        train(nn.Sequential(body, head))

    found = hung(launch, script).finding("unused-parameters")
    assert found["subject"] == "Branching.extra.weight" and source_at(found) == "self.extra = nn.Linear(4, 4)"
    assert found["fix"] == "pass find_unused_parameters=True to DistributedDataParallel"


def test_a_stalled_rank_is_named_with_its_line_and_a_slow_download_is_not(launch):
    def script():
        time.sleep(2 * (rank() == 0))
        dist.barrier()
        model = wrapped()
        optimizer = sgd(model)
        for count, batch in enumerate(epochs_of(sharded())):
            step(optimizer, loss_of(model, batch))
            if rank() == 1 and count == 4:
                time.sleep(2.5)

    run = launch(watched(script, hang_timeout=1)).finished()
    [found] = run.findings(least="warning")
    assert (found["rule"], found["subject"], source_at(found)) == ("stalled-rank", "rank 1", "time.sleep(2.5)")
