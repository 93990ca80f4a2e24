"""The engine and the checks need no Trainer: a small driver runs them on a plain DDP loop."""

import math
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import Rows
from support.ranks import join_group, rank, world
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard.checks.families import FAMILIES
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.job import Limits
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.core.wording import Wording
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.live import LiveReport


class PlainLoop:
    """Both the job and its driver."""

    stage, phase, device = "fit", "training", torch.device("cpu")
    resumed = trainer = scaler = ddp = controls = None
    terminating = uses_local_sgd = is_last_batch = False
    automatic_optimization = True
    schedulers = helpers = iterators = ()
    epoch = step = 0
    words = Wording()
    hyperparameters = loop_settings = library_versions = evaluation_loaders = staticmethod(dict)

    def __init__(self, model):
        self.job, self.model, self.topology = self, model, Topology(rank(), world(), world())
        self.optimizers = [torch.optim.SGD(model.parameters(), lr=0.1)]
        self.loader = DataLoader(rows := Rows(), 8, sampler=DistributedSampler(rows))
        self.limits = Limits(len(self.loader), max_epochs=2)

    def training_loaders(self):
        return [self.loader]

    def training_iterators(self):
        return self.iterators

    def split_by_loader(self, batch):
        return [batch]

    def line_of(self, part): ...

    def provide(self, kind, taps):
        if kind not in (events.LoaderPrepared, events.BatchDelivered):
            raise Unavailable(f"this loop has no {kind.__name__}")

    def default_report_folder(self):
        return os.environ["DDP_GUARD_REPORT_DIR"]

    def log_counts(self, counts): ...

    def kill_other_ranks(self): ...

    def fit(self, fault):
        plan = Plan(Options(), {name: (family, Settings()) for name, family in FAMILIES.items()})
        report = LiveReport(Report(world(), sections={"run": {"id": "plain"}}), "", speaks=rank() == 0)
        stage = GuardedStage(self, plan, report)
        dist.barrier()
        try:
            stage.begin()
            self.ddp = DistributedDataParallel(self.model)
            stage.loop.model_wrapped()
            stage.bus.publish(events.LoaderPrepared(self.loader, self.loader, training=True))
            stage.loop.training_starts()
            for epoch in range(2):
                self.epoch = epoch
                self.loader.sampler.set_epoch(0 if fault == "repeated-epoch-order" else epoch)
                self.run_epoch(stage.loop, stage.bus, fault)
            stage.loop.training_ends()
        finally:
            stage.close()

    def run_epoch(self, loop, bus, fault):
        [optimizer] = self.optimizers
        loop.epoch_starts(new_loaders=self.epoch == 0)
        self.iterators = [iter(self.loader)]
        for index, batch in enumerate(self.iterators[0]):
            bus.publish(events.BatchDelivered(batch))
            loop.batch_starts(batch, index)
            loss = F.cross_entropy((self.model if fault == "unsynced-gradients" else self.ddp)(batch[0]), batch[1])
            loop.backward_starts(loss := loss + (math.inf if fault == "non-finite-loss" and rank() else 0))
            optimizer.zero_grad()
            loss.backward()
            loop.backward_ends()
            loop.optimizer_steps(optimizer)
            optimizer.step()
            self.step += 1
            loop.batch_ended()
        loop.batches_ended()
        loop.epoch_ended()


def fit(fault=None):
    join_group()
    PlainLoop(nn.Sequential(nn.Linear(6, 4), *[nn.BatchNorm1d(4)] * (fault == "unsynced-batchnorm"))).fit(fault)


def test_a_healthy_loop_passes_and_the_trainers_rules_say_why_they_are_skipped(launch):
    run = launch(fit).quiet()
    assert {run.status(rule) for rule in ("repeated-epoch-order", "diverged-weights", "stalled-rank")} == {"passed"}
    assert run.report["checks"]["unsynced-metric"] == {"status": "skipped", "reason": "it needs a Lightning Trainer"}


@pytest.mark.parametrize(
    "rule", ["repeated-epoch-order", "unsynced-gradients", "unsynced-batchnorm", "non-finite-loss"]
)
def test_faults_are_found(launch, rule):
    assert launch(lambda: fit(rule)).findings(rule, least="warning")
