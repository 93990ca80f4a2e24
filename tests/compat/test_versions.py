"""A fault of each family, and its healthy twin, on whichever Lightning and torch are installed."""

import os
import sys
import time
from importlib import import_module
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lightning_ddp_guard as guard

LEGACY = version("pytorch-lightning").startswith("1.")
OWN_SAMPLER = {"replace_sampler_ddp" if LEGACY else "use_distributed_sampler": False}
BRIEF = {"accelerator": "cpu", "devices": 2, "max_epochs": 3, "logger": False, "enable_progress_bar": False}


@pytest.fixture(params=["pytorch_lightning"] if LEGACY else ["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return import_module(request.param)


class Forgetful(DistributedSampler):
    def __iter__(self):
        self.epoch = 0
        return super().__iter__()


def points(count):
    return TensorDataset(torch.randn(count, 4, generator=torch.Generator().manual_seed(count)))


def model_with(pl, fault):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            norm = nn.BatchNorm1d if fault == "unsynced-batchnorm" else guard.SyncBatchNorm
            self.net = nn.Sequential(nn.Linear(4, 4), norm(4))
            self.register_buffer("queue", torch.randn(64, 4))

        def training_step(self, batch, index):
            features = self.net((batch["first"] if isinstance(batch, dict) else batch)[0])
            keys = features.detach() if fault == "ungathered-queue" else guard.gather(features.detach())
            self.queue = torch.cat([keys, self.queue])[:64]
            if fault == "diverged-weights":
                self.net[0].bias.data += rank()
            if fault == "collective-mismatch" and rank() == 0 and index == 2:
                dist.barrier()
            if fault == "disconnected-loss" and rank() == 1:
                return torch.zeros((), requires_grad=True)
            return (features - 1).square().mean()

        def validation_step(self, batch, index):
            names = ["a", "b"][:: -1 if fault == "mismatched-log-keys" and rank() else 1]
            for name in names:
                self.log(name, batch[0].mean(), sync_dist=fault != "unsynced-metric")

        def train_dataloader(self):
            data = points(64 + 16 * rank() * (fault == "uneven-batches"))
            sampler = {"repeated-epoch-order": Forgetful, "uneven-batches": DistributedSampler}.get(fault)
            return DataLoader(data, batch_size=8, sampler=sampler and sampler(data))

        def val_dataloader(self):
            return DataLoader(points(16), batch_size=4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01 if fault == "unscaled-lr" else 0.02)

    return Model()


def fit(pl, fault=None, strategy="ddp_guard"):
    pl.seed_everything(0)
    rates = guard.LRScalingGuard(reference_lr=0.01, reference_batch_size=8, rule="linear")
    options = BRIEF | (OWN_SAMPLER if fault == "duplicated-data" else {})
    trainer = pl.Trainer(strategy=strategy, callbacks=[] if strategy == "ddp" else [rates], **options)
    model = model_with(pl, fault)
    trainer.fit(model)
    return [parameter.tolist() for parameter in model.parameters()]


FAULTS = [
    "repeated-epoch-order",
    "duplicated-data",
    "unsynced-metric",
    "mismatched-log-keys",
    "unsynced-batchnorm",
    "ungathered-queue",
    "unscaled-lr",
    "disconnected-loss",
    "diverged-weights",
    "uneven-batches",
]


def test_a_healthy_job_passes_every_rule_and_keeps_its_weights(launch, pl):
    guarded = launch(lambda: fit(pl)).quiet()
    assert {rule: guarded.status(rule) for rule in FAULTS} == dict.fromkeys(FAULTS, "passed")
    assert guarded.results == launch(lambda: fit(pl, strategy="ddp")).finished().results


@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_is_caught(launch, pl, rule):
    outcome = launch(lambda: fit(pl, rule), env={"DDP_GUARD_FAIL_ON": "warning", "DDP_GUARD_HANG_TIMEOUT": "5"})
    assert outcome.finding(rule)["severity"] != "info"


def test_a_deadlock_is_ended(launch, pl):
    outcome = launch(lambda: fit(pl, "collective-mismatch"), env={"DDP_GUARD_HANG_TIMEOUT": "2"})
    finding = outcome.finding("collective-mismatch")
    assert finding["severity"] == "error" and "barrier" in finding["ranks"]["0"]


@pytest.mark.parametrize("rule", ["unsynced-metric", "unsynced-batchnorm", "uneven-batches"])
def test_a_repair_works(launch, pl, rule):
    outcome = launch(lambda: fit(pl, rule), env={"DDP_GUARD_FIX": "1"}).quiet()
    assert outcome.finding(rule)["repaired"]
    assert outcome.results[0] == outcome.results[1]


def test_a_batch_limit_that_evens_the_ranks_is_no_fault(launch, pl):
    def job():
        model = model_with(pl, "uneven-batches")
        model.on_train_batch_end = lambda *args: time.sleep(0.4 * (args[-1] == 3))  # for the watchdog to look
        pl.Trainer(strategy="ddp_guard", limit_train_batches=4, **BRIEF).fit(model)

    assert launch(job).finished().status("uneven-batches") == "passed"


@pytest.mark.parametrize("sampler", [DistributedSampler, Forgetful])
def test_several_training_loaders_are_told_apart(launch, pl, sampler):
    def loaders():
        second = DataLoader(points(66), batch_size=8, sampler=sampler(points(66)), drop_last=True)
        return {"first": DataLoader(points(64), batch_size=8), "second": second}

    def job():
        model, firsts = model_with(pl, None), []
        model.train_dataloader = loaders
        model.on_train_batch_start = lambda batch, index: None if index else firsts.append(list(batch.values()))
        pl.Trainer(strategy="ddp_guard", **BRIEF).fit(model)
        return [f"train loader {i}" for i in range(2) if torch.equal(firsts[0][i][0], firsts[1][i][0])]

    outcome = launch(job, env={"DDP_GUARD_FAIL_ON": "never"}).finished()
    repeated = outcome.results[0]
    # Lightning 1.9 sets the epoch of a single loader only.
    assert len(repeated) == (2 if LEGACY else sampler is Forgetful)
    found = [(finding["rule"], finding["subject"]) for finding in outcome.findings(least="warning")]
    assert found == [("repeated-epoch-order", name) for name in repeated]


def test_the_variable_reaches_a_stock_trainer(launch, pl):
    outcome = launch(lambda: fit(pl, "ungathered-queue", strategy="ddp"), env={"DDP_GUARD": "1"})
    assert outcome.stopped().finding("ungathered-queue")["subject"] == "queue"


def test_the_parent_of_forked_ranks_gets_the_guards_error(launch, pl):
    def parent():
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        callback = guard.DDPGuard()
        with pytest.raises(guard.DDPGuardError):
            pl.Trainer(strategy="ddp_fork", callbacks=[callback], **BRIEF).fit(model_with(pl, "ungathered-queue"))
        return [finding.rule for finding in callback.findings if finding.severity == "error"]

    assert launch(parent, ranks=1).finished().results == [["ungathered-queue"]]


def test_a_private_name_that_is_gone_skips_its_checks(launch, pl):
    def job():
        # As a release would do it: the method has another name, and Lightning's own caller knows.
        connector = import_module(f"{pl.__name__}.trainer.connectors.data_connector")
        cls = getattr(connector, "DataConnector" if LEGACY else "_DataConnector")
        method = cls._prepare_dataloader

        def renamed(self):
            if sys._getframe(1).f_globals["__name__"].startswith("lightning_ddp_guard"):
                raise AttributeError
            return method.__get__(self)

        cls._prepare_dataloader = property(renamed)
        fit(pl)

    outcome = launch(job).quiet()
    assert outcome.status("duplicated-data") == "skipped"
    assert "_prepare_dataloader is not in this version" in outcome.report["checks"]["duplicated-data"]["reason"]
    assert outcome.status("diverged-weights") == "passed"


def test_parity_tells_local_batchnorm_from_synchronised(launch, pl):
    def job():
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        guard.assert_parity(lambda: fit(pl))
        with pytest.raises(AssertionError) as mismatch:
            guard.assert_parity(lambda: fit(pl, "unsynced-batchnorm"))
        return str(mismatch.value)

    assert "[batch-coupled-layer] net.1" in launch(job, ranks=1, deadline=180).finished().results[0]
