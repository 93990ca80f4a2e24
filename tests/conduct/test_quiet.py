"""Ordinary jobs get no warning, and end as they do on stock Lightning, to the bit."""

import collections
import dataclasses
import logging
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from support.jobs import Classifier, Feed, Manual, Rows, Validating, fit, held_out, make_trainer, shuffled
from support.ranks import rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def fitted(model, *loaders, **options):
    fit(model, *loaders, **options)
    return model


def gan(stock):
    class Model(Manual):
        def training_step(self, batch, index):
            for optimizer, sign in zip(self.optimizers(), (1, -1)):
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(sign * self.loss((batch[0] + torch.randn(6), batch[1])))
                    optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.body, self.head)]

    return fitted(Model(), stock=stock, guarded={"find_unused_parameters": True})


def tied_frozen_and_dropout(stock):
    first, second = nn.Linear(12, 12), nn.Linear(12, 12)
    second.weight = first.weight
    first.bias.requires_grad_(False)
    return fitted(Classifier(nn.Sequential(first, nn.Dropout(), second)), stock=stock, gradient_clip_val=0.5)


def sparse_gradients(stock):
    class Model(Classifier):
        def loss(self, batch):
            return super().loss((batch[0] + self.table(batch[2]), batch[1]))

    model = Model()
    model.table = nn.Embedding(96, 6, sparse=True)
    return fitted(model, stock=stock)


def activation_checkpointing(stock):
    class Model(Classifier):
        def loss(self, batch):
            return checkpoint(super().loss, batch, use_reentrant=False)

    return fitted(Model(nn.Dropout()), stock=stock)


def skipped_steps(stock):
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) * (torch.inf if (rank(), self.global_step) == (1, 3) else 1)

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    return fitted(Model(), stock=stock, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])


def several_loaders(stock):
    class Model(Validating):
        def training_step(self, batch, index):
            return self.loss(batch[0]) + self.loss(batch[1]["short"])

    return fitted(Model(), [shuffled(), {"short": shuffled(32, 4)}], [held_out(), held_out(16)], stock=stock)


def tuner(stock):
    class Model(Validating):
        batch_size = 4

        def train_dataloader(self):
            return shuffled(batch=self.batch_size)

    model, trainer = Model(), make_trainer(stock=stock)
    Tuner(trainer).lr_find(model, num_training=25, early_stop_threshold=None)
    trainer.fit(model)
    return model


def predict(stock):
    class Model(Classifier):
        def predict_step(self, batch, index):
            return self(batch[0])

    model = Model()
    assert fit(model, stock=stock).predict(model, held_out(21))
    return model


def mid_epoch_resume(stock):
    fit(
        Classifier(),
        stock=stock,
        max_steps=9,
        callbacks=[ModelCheckpoint(".", "mid", every_n_train_steps=8)],
        enable_checkpointing=True,
    )
    guarded = None if stock else {"ignore": "resume-replays-data"}
    return fitted(Classifier(), stock=stock, guarded=guarded, ckpt_path="mid.ckpt", max_epochs=4)


def with_options(**options):
    return lambda stock: fitted(Validating(), None, held_out(), stock=stock, **options)


JOBS = {
    job.__name__: job
    for job in (
        gan,
        tied_frozen_and_dropout,
        sparse_gradients,
        activation_checkpointing,
        skipped_steps,
        several_loaders,
        tuner,
        predict,
        mid_epoch_resume,
    )
} | {
    "weight averaging": with_options(callbacks=[WeightAveraging()]),
    "swa": with_options(callbacks=[StochasticWeightAveraging(0.01, 2)], max_epochs=4),
    "bf16": with_options(precision="bf16-true"),
    "fast_dev_run": with_options(fast_dev_run=True),
    "overfit_batches": with_options(overfit_batches=2),
    "reloading": with_options(reload_dataloaders_every_n_epochs=1, val_check_interval=0.5, num_sanity_val_steps=2),
    "static graph": with_options(guarded={"static_graph": True, "gradient_as_bucket_view": True}),
}


def ending(job, stock):
    pl.seed_everything(3)
    model = job(stock)
    return model.weights(), model.seen, random.random(), np.random.rand(), float(torch.rand(()))


@pytest.mark.parametrize("name", JOBS)
def test_quiet_and_unchanged(launch, name):
    guarded = launch(lambda: ending(JOBS[name], stock=False)).quiet()
    assert guarded.results == launch(lambda: ending(JOBS[name], stock=True)).finished().results
    assert "no longer audited" not in guarded.logs[0] and "ddp-guard" not in guarded.logs[1]


def test_a_healthy_run_prints_two_lines(launch):
    def job():
        logging.disable(logging.INFO)
        fit(Validating(), None, held_out(), accumulate_grad_batches=2)

    first, last = launch(job).quiet().logs[0].splitlines()
    assert (
        first
        == "ddp-guard: 2 ranks, global batch 32 (8 x 2 ranks x 2 accumulated), 3 steps an epoch, learning rate 0.05"
    )
    assert "checks passed" in last and "skipped" in last and last.endswith("report.json")


def test_one_device_prints_nothing(launch):
    run = launch(lambda: fitted(Classifier(nn.BatchNorm1d(12))) and None, ranks=1).quiet()
    assert "ddp-guard" not in run.logs[0] and run.report["findings"] == []
    assert run.report["checks"]["diverged-weights"] == {"status": "skipped", "reason": "there is one process"}


def test_a_batch_that_the_user_moves_to_the_device_is_not_taken_for_training_data(launch):
    class Model(Classifier):
        def on_train_batch_start(self, *_):
            for batch in held_out(512, 64):  # the same on every rank
                self.trainer.strategy.batch_to_device(batch)

    run = launch(lambda: fit(Model(), DataLoader(Feed(), 4)) and None).quiet()
    assert run.status("duplicated-data") == run.status("overlapping-shards") == "passed"


@dataclasses.dataclass
class Boxed:
    items: object


class Hostile(collections.UserDict):
    def items(self):
        raise KeyError("no")


ODD_BATCHES = {
    "text": lambda items: "\ud800 " + str(items[0][2]),
    "a number": lambda items: items[0][2],
    "a dataclass": lambda items: Boxed(np.array([item[2] for item in items])),
    "ragged": lambda items: [item[0][: 1 + item[2] % 5] for item in items],
    "objects": lambda items: np.array([{"id": item[2]} for item in items]),
    "sparse, complex and empty": lambda items: (
        torch.eye(8).to_sparse(),
        torch.stack([item[0] for item in items]).cfloat().conj(),
        torch.empty(8, 0),
        None,
    ),
    "a generator": lambda items: (item for item in items),
    "a mapping that raises": lambda items: Hostile(),
}


@pytest.mark.parametrize("name", ODD_BATCHES)
def test_no_batch_breaks_a_check(launch, name):
    class Model(Classifier):
        def transfer_batch_to_device(self, batch, *_):
            return batch

        def training_step(self, batch, index):
            assert name != "a generator" or len(list(batch)) == 8
            return self.loss((Rows(8).features, Rows(8).labels))

    run = launch(lambda: fitted(Model(), DataLoader(Rows(), 8, shuffle=True, collate_fn=ODD_BATCHES[name])) and None)
    assert run.quiet().status("repeated-epoch-order") == "passed"


@pytest.mark.parametrize("whole", [False, True], ids=["a layer", "the module"])
def test_a_compiled_model_is_not_compiled_again(launch, whole):
    class Model(Classifier):
        def training_step(self, batch, index):
            return self.loss(batch)

    def job(stock):
        graphs, model = [], Model(nn.BatchNorm1d(12))

        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        if whole:
            model = torch.compile(model, backend=backend)
        else:
            model.body = torch.compile(model.body, backend=backend)
        fit(model, shuffled(384, 16), stock=stock, guarded={} if stock else {"every_n_steps": 2})
        return len(graphs), model.weights()

    assert launch(lambda: job(False)).quiet().results == launch(lambda: job(True)).finished().results
