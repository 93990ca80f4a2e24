import time

import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins.environments import LightningEnvironment
from support.jobs import Classifier, Rows, fit, make_trainer
from support.ranks import join_group, rank
from torch import nn
from torch.utils.data import DataLoader

BRIEF = {"hang_timeout": 1.5}


def test_a_limit_that_every_rank_reaches(prove):
    def job(fixed):
        loader = DataLoader(Rows(48 + 16 * rank(), first=100 * rank()), 8, shuffle=True)
        fit(Classifier(), loader, use_distributed_sampler=False, limit_train_batches=6 if fixed else None)

    prove("uneven-batches", job, "set Trainer(limit_train_batches=6)")


class Stopping(Classifier):
    def __init__(self, together):
        super().__init__()
        self.together = together

    def decide(self):
        stop = rank() == 1 and self.global_step == 3
        return self.trainer.strategy.reduce_boolean_decision(stop, all=False) if self.together else stop


class SetsShouldStop(Stopping):
    def on_train_batch_end(self, *_):
        if self.decide():
            self.trainer.should_stop = True


class ReturnsMinusOne(Stopping):
    def on_train_batch_start(self, *_):
        return -1 if self.decide() else None


@pytest.mark.parametrize(
    ("kind", "printed", "at"),
    [(SetsShouldStop, "set should_stop", "should_stop = True"), (ReturnsMinusOne, "return -1", "return -1")],
)
def test_a_stop_that_is_decided_together(prove, kind, printed, at):
    def job(fixed):
        assert fit(kind(together=fixed), max_epochs=1).global_step == 3

    prove("rank-local-stop", job, f"reduce_boolean_decision(stop, all=False) on every rank; then {printed}", at=at)


class Branching(Classifier):
    def __init__(self, takers):
        super().__init__()
        self.extra, self.takers = nn.Linear(6, 6), takers

    def forward(self, features):
        return super().forward(self.extra(features) if rank() in self.takers else features)


def test_find_unused_parameters(prove):
    def job(fixed):
        fit(Branching(takers=[0]), guarded={"find_unused_parameters": fixed})

    prove("unused-parameters", job, "pass find_unused_parameters=True to the strategy")


def test_freezing_what_no_step_needs(prove):
    def job(fixed):
        model = Branching(takers=[])
        model.extra.requires_grad_(not fixed)
        fit(model)

    prove("unused-parameters", job, "remove or freeze them before DDP wraps the model")


def save(model):
    model.trainer.save_checkpoint("mine.ckpt")


def gather(model):
    model.all_gather(1.0)


def compute(model):
    model.count.compute()


@pytest.mark.parametrize(
    ("call", "printed", "at"),
    [
        (save, "call trainer.save_checkpoint on every rank", "save_checkpoint("),
        (gather, "call all_gather on every rank", "all_gather(1.0)"),
        (compute, "call compute() on every rank", "count.compute()"),
    ],
)
def test_a_call_on_every_rank(prove, call, printed, at):
    def job(fixed):
        model = Classifier()
        model.count = torchmetrics.SumMetric()
        model.on_train_batch_start = lambda *_: model.count.update(1)
        model.on_train_batch_end = lambda *_: call(model) if fixed or rank() == 0 else None
        fit(model, guarded=BRIEF, max_steps=3)

    prove("collective-mismatch", job, printed, at=at)


def test_rank_zero_only_in_place_of_sync_dist(prove):
    def job(fixed):
        class Model(Classifier):
            def on_train_batch_end(self, *_):
                if rank() == 0 and self.global_step == 5:  # between audits, which would compare the keys
                    self.log("mine", 1.0, **{"rank_zero_only" if fixed else "sync_dist": True}, prog_bar=True)

        fit(Model(), guarded=BRIEF, max_steps=6)

    prove("collective-mismatch", job, "pass rank_zero_only=True in place of sync_dist", at='self.log("mine"')


def test_a_timeout_that_allows_the_wait(prove):
    class Model(Classifier):
        def on_train_batch_start(self, *_):
            if rank() == 0 and self.global_step == 2:
                time.sleep(self.seconds)

    def job(fixed):
        model = Model()
        model.seconds = 2.5 if fixed else 60
        fit(model, guarded={"hang_timeout": 120 if fixed else 1.5, "on_hang": "abort"}, max_steps=4)

    prove("stalled-rank", job, "raise hang_timeout", at="time.sleep")


def test_a_skipped_batch_that_keeps_its_graph(prove):
    def job(fixed):
        class Model(Classifier):
            def training_step(self, batch, index):
                loss = self.loss(batch)
                if (rank(), index) == (1, 2):
                    return 0 * loss if fixed else torch.zeros((), requires_grad=True)
                return loss

        fit(Model())

    prove("disconnected-loss", job, "return 0 * loss", at="requires_grad=True")


def test_as_many_devices_as_processes(prove):
    def job(fixed):
        join_group()
        model = Classifier()
        trainer = make_trainer(devices=2 if fixed else 4, plugins=[LightningEnvironment()])
        trainer.fit(model, DataLoader(Rows(), 8, shuffle=True))
        return len(model.seen[0])

    prove("wrong-world-size", job, "lower devices and num_nodes", lambda counts: sum(counts) == 96)


def test_more_workers_for_a_slow_disk(prove):
    def job(fixed):
        class Disk(Rows):
            def __getitems__(self, indices):
                time.sleep(0.08 * rank())
                return [self[index] for index in indices]

        class Model(Classifier):
            def training_step(self, batch, index):
                time.sleep(0.04)
                return self.loss(batch)

        loader = DataLoader(Disk(60), 1, shuffle=True, num_workers=4 if fixed else 0)
        fit(Model(), loader, max_epochs=1)
        return 0.08 / max(loader.num_workers, 1)

    prove("slow-rank", job, "more workers", lambda seconds_a_batch: seconds_a_batch[1] < 0.04)
