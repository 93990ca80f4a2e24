"""lightning-bolts' own models, on Lightning 1.9."""

import runpy
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pl_bolts.models.self_supervised import BYOL, Moco_v2, SimCLR
from support.ranks import run_command
from torch.utils.data import DataLoader

EXAMPLE = Path(__file__).parents[2] / "examples/bolts/train_moco.py"
example = runpy.run_path(str(EXAMPLE))
BRIEF = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_checkpointing": False}


def views(count, images=64, batch_size=16):
    noise = torch.randn(images, count, 3, 32, 32, generator=torch.Generator().manual_seed(images))
    return DataLoader([(tuple(sample), 0) for sample in noise], batch_size=batch_size)


def rules(outcome, least="warning"):
    return {finding["rule"] for finding in outcome.findings(least=least)}


def test_a_moco_that_gathers_has_no_queue_or_batchnorm_finding(launch):
    outcome = launch(lambda: example["train"]("ddp_guard"), deadline=180).quiet()
    assert not rules(outcome, "info") & {"ungathered-queue", "rank-local-state", "unsynced-batchnorm"}
    assert "shuffled" in outcome.report["checks"]["unsynced-batchnorm"]["reason"]
    for rule in ("ungathered-queue", "diverged-weights", "repeated-epoch-order", "duplicated-data"):
        assert outcome.status(rule) == "passed"


def test_a_moco_that_does_not_gather_is_stopped_by_the_example(tmp_path):
    done = run_command([sys.executable, EXAMPLE, "--strategy", "ddp_fork"], tmp_path)
    assert done.returncode == 1
    assert "error[ungathered-queue] queue" in done.stdout
    assert "warning[unsynced-batchnorm]" in done.stdout
    assert "gathers only under a DDPStrategy" in done.stdout
    assert done.stdout.count("DDPGuardError: [ungathered-queue]") == 1


def test_the_fix_names_bolts_for_a_subclass_too(launch):
    class Ungathered(Moco_v2):
        _use_ddp = staticmethod(lambda trainer: False)

    def job():
        trainer = pl.Trainer(strategy="ddp_guard", max_epochs=1, limit_val_batches=0, **BRIEF)
        trainer.fit(Ungathered(emb_dim=16, num_negatives=128), datamodule=example["NoisyViews"]())

    assert "lightning-bolts" in launch(job, deadline=180).stopped().finding("ungathered-queue")["fix"]


def test_validation_fills_the_second_queue_quietly_and_logs_local_values(launch):
    class Validated(example["NoisyViews"]):
        def val_dataloader(self):
            return views(2, images=16, batch_size=8)

    def job():
        torch.Tensor.cuda = lambda self: self
        trainer = pl.Trainer(strategy="ddp_guard", max_epochs=2, **BRIEF)
        trainer.fit(Moco_v2(emb_dim=16, num_negatives=128), datamodule=Validated())

    outcome = launch(job, deadline=180).finished()
    assert rules(outcome) == {"unsynced-metric"}  # bolts logs val_loss without sync_dist
    assert outcome.finding("unsynced-metric")["subject"] == "val_loss"


def simclr():
    small = {"arch": "resnet18", "hidden_mlp": 512, "feat_dim": 16, "warmup_epochs": 1, "max_epochs": 2}
    return SimCLR(gpus=2, num_samples=64, batch_size=16, dataset="cifar10", **small)


def byol():
    small = {"encoder_out_dim": 512, "projector_hidden_dim": 32, "projector_out_dim": 16}
    return BYOL(base_encoder="resnet18", learning_rate=1e-3, warmup_epochs=1, max_epochs=2, **small)


@pytest.mark.parametrize("model", [simclr, byol])
def test_other_models_train_quietly(launch, model):
    def job():
        pl.seed_everything(0)
        trainer = pl.Trainer(strategy="ddp_guard", max_epochs=2, limit_val_batches=0, **BRIEF)
        trainer.fit(model(), views(3))
        return trainer.global_step

    outcome = launch(job, deadline=180).quiet()
    assert outcome.results == [4, 4]
    assert outcome.status("diverged-weights") == outcome.status("rank-local-state") == "passed"
