"""Small jobs, written for eight GPUs, from parts that each test swaps."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard.preflight.launch.options import ParityOptions, UserScript
from lightning_ddp_guard.preflight.verdict import check


def points(count=64):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return [(row, row[:4].argmax()) for row in inputs]


def sentences(count=64):
    generator = torch.Generator().manual_seed(count)
    return [torch.randint(1, 20, (2 + i * 7 % 9,), generator=generator) for i in range(count)]


def pad(samples):
    return {"tokens": nn.utils.rnn.pad_sequence(samples, batch_first=True)}


def network(*middle):
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 4))


def classify(model, batch):
    return F.cross_entropy(model.net(batch[0]), batch[1])


def contrast(gather):
    def loss(model, batch):
        left, right = (gather(model, F.normalize(model.net(view))) for view in (batch[0], batch[0].flip(1)))
        return F.cross_entropy(torch.einsum("ic,jc->ij", left, right) * 5, torch.arange(len(left)))

    return loss


class Model(pl.LightningModule):
    def __init__(self, loss=classify, net=None, validate=None):
        super().__init__()
        self.loss, self.validate = loss, validate
        self.net = network() if net is None else net

    def training_step(self, batch, batch_idx):
        return self.loss(self, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validate(self, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(model, train=None, validation=None, **options):
    trainer = pl.Trainer(**{"accelerator": "gpu", "devices": 8, "strategy": "ddp", "max_epochs": 9} | options)
    if validation is None and model.validate:
        validation = DataLoader(points(24), 4)
    trainer.fit(model, DataLoader(points(), 4, shuffle=True) if train is None else train, validation)


def compare(job, **options):
    return check(UserScript(job), ParityOptions(timeout=60, **options), lambda _: None)


def _story(outcome):
    return "\n".join(text.plain for text in outcome.texts())


def matches(job, **options):
    outcome = compare(job, **options)
    assert outcome.verdict == "match", _story(outcome)
    return outcome


def only_finding(job, **options):
    outcome = compare(job, **options)
    assert outcome.verdict == "mismatch" and len(outcome.findings) == 1, _story(outcome)
    return outcome.findings[0]


def why_inconclusive(job, **options):
    outcome = compare(job, **options)
    assert outcome.verdict == "inconclusive", _story(outcome)
    return " ".join(outcome.reasons)
