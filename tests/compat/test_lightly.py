"""Self-supervised methods made of lightly's losses, heads and memory banks."""

import copy
import json
import runpy
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightly.loss import DINOLoss, SwaVLoss
from lightly.models import modules, utils
from lightly.models.modules.memory_bank import MemoryBankModule
from support.ranks import run_command
from torch import nn

EXAMPLE = Path(__file__).parents[2] / "examples/lightly/train_contrastive.py"
example = runpy.run_path(str(EXAMPLE))


class Method(pl.LightningModule):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class DINO(Method):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = (
            nn.Sequential(example["backbone"](), modules.DINOProjectionHead(32, 32, 8, 64, freeze_last_layer=1))
            for _ in range(2)
        )
        utils.deactivate_requires_grad(self.teacher)
        self.criterion = DINOLoss(output_dim=64)

    def training_step(self, views):
        utils.update_momentum(self.student, self.teacher, m=0.99)
        outputs = [[network(view) for view in views] for network in (self.teacher, self.student)]
        return self.criterion(*outputs, epoch=self.current_epoch)

    def on_after_backward(self):
        self.student[1].cancel_last_layer_gradients(current_epoch=self.current_epoch)


class SwAV(Method):
    def __init__(self, queue=False):
        super().__init__()
        self.encoder = nn.Sequential(example["backbone"](), modules.SwaVProjectionHead(32, 32, 16))
        self.prototypes = modules.SwaVPrototypes(16, n_prototypes=24)
        self.criterion = SwaVLoss(sinkhorn_gather_distributed=True)
        self.queues = nn.ModuleList(MemoryBankModule((128, 16)) for _ in range(2 * queue))

    def training_step(self, views):
        self.prototypes.normalize()
        features = [nn.functional.normalize(self.encoder(view)) for view in views]
        with torch.no_grad():
            queued = [self.prototypes(bank(f, update=True)[1].T) for bank, f in zip(self.queues, features)]
        return self.criterion([self.prototypes(f) for f in features], [], queued or None)


class ShuffledMoCo(example["MoCo"]):
    def __init__(self):
        super().__init__(gather=True)
        self.encoder.insert(0, nn.BatchNorm2d(3))
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def training_step(self, views):
        queries = self.encoder(views[0])
        shuffled, order = utils.batch_shuffle(views[1], distributed=True)
        keys = utils.batch_unshuffle(self.key_encoder(shuffled), order, distributed=True)
        return self.criterion(queries, keys)


@pytest.fixture
def fit(launch):
    def job(make):
        pl.seed_everything(0)
        example["fit"](make())

    return lambda make: launch(lambda: job(make))


def test_moco_with_lightlys_default_is_stopped_with_its_flag_as_the_fix(fit):
    outcome = fit(lambda: example["MoCo"](gather=False)).stopped()
    (finding,) = outcome.findings(least="warning")
    assert (finding["rule"], finding["subject"]) == ("ungathered-queue", "criterion.memory_bank.bank")
    assert finding["fix"].startswith("pass gather_distributed=True")
    assert "own 16 keys; the global batch has 32" in finding["message"]


HEALTHY = {
    "moco": lambda: example["MoCo"](gather=True),
    "simclr": lambda: example["SimCLR"](gather=True),
    "dino": DINO,
    "swav": SwAV,
}


@pytest.mark.parametrize("method", HEALTHY)
def test_methods_that_gather_are_quiet(fit, method):
    outcome = fit(HEALTHY[method]).quiet()
    for rule in ("ungathered-queue", "rank-local-state", "diverged-weights", "gather-without-gradient"):
        assert outcome.status(rule) == "passed"


def test_lightlys_batch_shuffle_counts_as_shuffled_batchnorm(fit):
    assert "shuffled" in fit(ShuffledMoCo).quiet().report["checks"]["unsynced-batchnorm"]["reason"]


def test_gathering_keys_is_not_taken_for_a_shuffle(fit):
    class Unshuffled(ShuffledMoCo):
        def training_step(self, views):
            return sum(self.criterion(self.encoder(a), self.key_encoder(b)) for a, b in (views, views[::-1]))

    assert fit(Unshuffled).finished().status("unsynced-batchnorm") == "fired"


def test_swavs_local_queues_are_overwritten_by_rank_0s(fit):
    (found,) = fit(lambda: SwAV(queue=True)).stopped().findings("ungathered-queue")
    assert found["subjects"] == ["queues.0.bank", "queues.1.bank"]


@pytest.mark.parametrize(("flags", "rules"), [([], ["batch-coupled-loss"]), (["--gather"], [])])
def test_parity_of_the_contrastive_loss(tmp_path, flags, rules):
    command = [Path(sys.executable).with_name("ddp-guard"), "parity", "--json", "parity.json"]
    done = run_command([*command, EXAMPLE, "simclr", *flags], tmp_path, deadline=300)
    assert done.returncode == len(rules), done.stdout
    report = json.loads((tmp_path / "parity.json").read_text())
    assert report["parity"]["verdict"] == ("mismatch" if rules else "match")
    assert [finding["rule"] for finding in report["findings"]] == rules
