"""`slow-rank`. Time is spent asleep, and by a wide margin, so that no result follows this machine's speed."""

import socket
import time

import pytest
import torch
from support.jobs import Classifier, Rows, fit
from support.loops import epochs_of, loss_of, net, sgd, sharded, step, watched, wrapped
from support.ranks import rank
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard.checks.hangs.judges.pace import Pace, judge_paces
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.taps import stopwatch

PAUSE = 0.04


class SlowRows(Rows):
    def __init__(self, ranks, workers=0):
        super().__init__(2 * 8 * 36)
        self.pause = PAUSE * (1 + 2 * workers) if rank() in ranks else 0.002

    def __getitems__(self, indices):
        time.sleep(self.pause)
        return [self[index] for index in indices]


class SlowBackward(nn.Module):
    def forward(self, x):
        x.register_hook(lambda _: time.sleep(PAUSE * rank()))
        return x


def in_a_trainer(model, slow=(), **loader):
    return lambda: (
        fit(model(), DataLoader(SlowRows(slow, loader.get("num_workers", 0)), 8, shuffle=True, **loader), max_epochs=1)
        and None
    )


def test_a_slow_backward_pass_behind_layers_that_communicate(launch):
    run = launch(in_a_trainer(lambda: Classifier(nn.Sequential(SlowBackward(), nn.BatchNorm1d(12))))).finished()
    found = run.finding("slow-rank")
    assert (found["subject"], found["severity"]) == ("rank 1", "warning") and "% of the job's time" in found[
        "consequence"
    ]
    assert socket.gethostname() in found["message"] and "more on compute" in found["message"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_loader(launch, workers):
    found = launch(in_a_trainer(Classifier, slow=[0], num_workers=workers)).finished().finding("slow-rank")
    assert found["subject"] == "rank 0" and "loading data" in found["message"]


def test_loaders_that_are_all_too_slow(launch):
    assert launch(in_a_trainer(Classifier, slow=[0, 1], num_workers=1)).quiet().status("slow-rank") == "passed"


def test_first_steps_and_rank_zeros_logging(launch):
    class Model(Classifier):
        def training_step(self, batch, index):
            time.sleep(5 * PAUSE * (rank() == 1 and index < 3) + 2 * PAUSE * (rank() == 0 and index % 10 == 0))
            return self.loss(batch)

        def on_train_batch_end(self, *_):
            time.sleep(PAUSE * (rank() == 0))

    assert launch(in_a_trainer(lambda: Model(nn.GroupNorm(1, 12)))).quiet().status("slow-rank") == "passed"


@pytest.mark.parametrize("slow", [[], [1]])
def test_a_plain_loop_whose_rank_zero_logs_while_the_others_wait_in_a_collective(launch, slow):
    def script():
        model = wrapped(net())
        optimizer = sgd(model)
        for batch in epochs_of(sharded(SlowRows(slow)), 1):
            loss = loss_of(model, batch)
            torch.distributed.all_reduce(loss.detach().clone())
            step(optimizer, loss)
            time.sleep(PAUSE / 4 * (rank() == 0))

    run = launch(watched(script)).finished()
    assert [found["subject"] for found in run.findings("slow-rank")] == ["rank 1"] * len(slow)
    assert run.status("slow-rank") != "skipped"


def test_on_a_gpu_events_are_recorded_between_audits_and_read_only_once_they_are_reached(launch):
    class Event:
        """In place of CUDA's. It has no way to wait."""

        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.time = time.perf_counter()

        def query(self):
            return time.perf_counter() > self.time + PAUSE

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return 1000 * (later.time - self.time)

    def job():
        usual = stopwatch.stopwatch
        stopwatch.stopwatch = lambda _, queue: usual(torch.device("cuda"), queue)
        vars(torch.cuda).update(Event=Event, current_stream=str, is_current_stream_capturing=bool)
        in_a_trainer(lambda: Classifier(SlowBackward()))()

    assert launch(job).finished().finding("slow-rank")["subject"] == "rank 1"


def pace(own, waiting, crowding=0.0, spread=0.02):
    return Pace("node", [own * (1 - spread), own, own * (1 + spread)], own + waiting, 0, own, waiting, None, crowding)


@pytest.mark.parametrize(
    ("records", "found"),
    [
        ([pace(100, 35)] * 5 + [pace(130, 5)] + [pace(100, 35)] * 2, ["That costs 22% of the job's time."]),
        ([pace(100, 15), pace(110, 5)], []),
        ([pace(100, 35), pace(130, 5, crowding=0.4)], []),
        ([pace(100, 35, spread=0.3), pace(130, 5, spread=0.3)], []),  # samples of all lengths
        ([pace(100, 5), pace(130, 5)], []),  # no one is seen to wait for it
        ([pace(1, 1), pace(2, 0)], []),
    ],
)
def test_what_counts_as_slow(records, found):
    assert [finding.consequence for finding in judge_paces(records, Settings())] == found
