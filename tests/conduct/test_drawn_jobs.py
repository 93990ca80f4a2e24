"""Jobs drawn from combinations of habits end with stock Lightning's weights and random streams, and get no warning."""

import copy
import functools
import io
import itertools
import random
import signal

import lightning.pytorch as pl
import numpy as np
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.jobs import Feed, Rows, Scheduled, Validating, generator, held_out, make_trainer, shuffled
from support.ranks import rank, world
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler


class Augmented(Rows):
    def __getitem__(self, index):
        features, *rest = super().__getitem__(index)
        return features + random.random() * torch.randn(6), *rest


def counting_schedule(optimizer):
    calls = itertools.count()
    return lr_scheduler.LambdaLR(optimizer, lambda _: 0.98 ** next(calls))


def warm_up_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def checkpoint_in_memory(trainer, *_):
    torch.save(trainer._checkpoint_connector.dump_checkpoint(), io.BytesIO())


def new_head(trainer, model, loader):
    model.head = nn.Linear(12, 4)
    model.head.weight.data.normal_(generator=generator(rank()))
    trainer.fit_loop.max_epochs += 1
    trainer.fit(model, loader, held_out())


def resume(trainer, model, loader):
    trainer.save_checkpoint("last.ckpt")
    trainer.fit_loop.max_epochs += 1
    trainer.fit(model, loader, held_out(), ckpt_path="last.ckpt")


HABITS = {
    "loader": {
        "shuffled": lambda: shuffled(128, 16),
        "in order": lambda: DataLoader(rows := Rows(128), 16, sampler=DistributedSampler(rows, world(), rank(), False)),
        "augmented": lambda: DataLoader(Augmented(135), 16, shuffle=True, drop_last=True),
        "weighted": lambda: DataLoader(Rows(128), 16, sampler=WeightedRandomSampler(torch.arange(1.0, 129), 128)),
        "stream": lambda: DataLoader(Feed(128), 16),
    },
    "scheduler": {
        "staircase": lambda optimizer: lr_scheduler.StepLR(optimizer, 8),
        "counting": counting_schedule,
        "random": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 0.5 + np.random.rand() / 2),
        "sequential": warm_up_then_cosine,
    },
    "copy": {
        "none": lambda model: None,
        "teacher": lambda model: copy.deepcopy(model.body)(torch.ones(2, 6)),
        "pickle": lambda model: torch.save((model.body, model.trainer.optimizers), io.BytesIO()),
        "average": lambda model: rank() == 0 and AveragedModel(model.body).eval()(torch.ones(2, 6)),
    },
    "signal": {
        "ignored": lambda trainer: signal.SIG_IGN,
        "function": lambda trainer: lambda number, frame: checkpoint_in_memory(trainer),
        "partial": lambda trainer: functools.partial(checkpoint_in_memory, trainer),
    },
    "then": {
        "nothing": lambda *_: None,
        "test": lambda trainer, model, _: trainer.test(model, held_out(), verbose=False),
        "new head": new_head,
        "resume": resume,
    },
    "options": {
        "plain": {},
        "accumulation": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
        "sanity check": {"num_sanity_val_steps": 2, "val_check_interval": 4},
    },
}


def run(names, stock):
    habits = {kind: HABITS[kind][name] for kind, name in names.items()}

    class Model(Scheduled, Validating):
        def training_step(self, batch, index):
            if index in (0, 3):
                habits["copy"](self)
            if index == 1 + rank():
                signal.raise_signal(signal.SIGUSR2)
            return super().training_step(batch, index)

    pl.seed_everything(5)
    model, loader = Model(habits["scheduler"], nn.Sequential(nn.BatchNorm1d(12), nn.Dropout())), habits["loader"]()
    trainer = make_trainer(stock=stock, **habits["options"])
    signal.signal(signal.SIGUSR2, habits["signal"](trainer))
    trainer.fit(model, loader, held_out())
    habits["then"](trainer, model, loader)
    return model.weights(), model.seen, random.random(), np.random.rand(), float(torch.rand(()))


@settings(max_examples=12, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.fixed_dictionaries({kind: st.sampled_from(list(choices)) for kind, choices in HABITS.items()}))
def test_a_correct_job_never_notices_the_guard(launch, names):
    guarded = launch(lambda: run(names, stock=False)).quiet()
    assert guarded.results == launch(lambda: run(names, stock=True)).finished().results
