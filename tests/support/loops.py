"""Small plain loops to plant faults in."""

import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ddp_guard as guard
from support.jobs import Rows
from support.ranks import join_group

TRAINER_WORDS = re.compile(r"Trainer\(|trainer\.|training_step|self\.log|Guard\(|strategy=\"|fix=|Lightning")


def net(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 4))


def wrapped(model=None, **settings):
    return DistributedDataParallel(model or net(), **settings)


def sgd(*models, lr=0.1):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=lr, momentum=0.9)


def sharded(data=None, batch=8, seed=0, **settings):
    data = Rows() if data is None else data
    return DataLoader(data, batch, sampler=DistributedSampler(data, seed=seed), **settings)


def epochs_of(loader, count=2):
    for epoch in range(count):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        yield from loader


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model=None, loader=None, optimizer=None, epochs=2):
    model = wrapped() if model is None else model
    optimizer = optimizer or sgd(model)
    for batch in epochs_of(sharded() if loader is None else loader, epochs):
        step(optimizer, loss_of(model, batch))
    return model


@torch.no_grad()
def evaluate(model, loader):
    return sum(float(loss_of(model, batch)) for batch in loader)


def weights_of(*models):
    return [p.detach().numpy().tobytes() for model in models for p in model.parameters()]


def watched(script, **options):
    """A job for `launch`."""

    def job():
        guard.watch(**options)
        return unwatched(script)()

    return job


def unwatched(script):
    def job():
        join_group()
        torch.manual_seed(0)
        return script()

    return job


def loud(run):
    """The rules that fired above a note. None of them may speak of a Trainer."""
    for finding in run.report["findings"]:
        assert not TRAINER_WORDS.search(" ".join(finding[key] for key in ("message", "fix", "consequence"))), finding
    return {finding["rule"] for finding in run.findings(least="warning")}
