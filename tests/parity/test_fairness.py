"""Kinds of job that must be compared fairly, or not at all."""

import random
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from parity.kit import (
    Model,
    classify,
    contrast,
    fit,
    matches,
    network,
    only_finding,
    points,
    sentences,
    why_inconclusive,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, default_collate

import lightning_ddp_guard as guard
from lightning_ddp_guard.preflight.record import store


class DropPath(nn.Module):
    drop_prob: float

    def forward(self, x):
        return x * (torch.rand(len(x), 1) >= self.drop_prob) if self.drop_prob else x


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.path, self.rnn = DropPath(), nn.GRU(12, 12, 2, dropout=0.5, batch_first=True)
        self.path.drop_prob = 0.5

    def forward(self, x):
        x = checkpoint(F.dropout, self.path(x), 0.5, use_reentrant=False).view(-1, 1, 3, 4)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return self.rnn(x.reshape(-1, 1, 12))[0][:, 0]


def test_every_kind_of_dropout_is_switched_off():
    matches(lambda: fit(Model(net=network(nn.Dropout(0.5), Dropping()))))


def _forked_noise(x):
    with torch.random.fork_rng():
        return torch.randn_like(x)


@pytest.mark.parametrize("source", ["torch", "generator", "numpy", "forked", "unseeded"])
def test_noise_for_each_sample_is_replayed_from_torch_and_else_inconclusive(source):
    def job():
        generator, numbers = torch.Generator().manual_seed(0), np.random.default_rng(0)
        noise = {
            "torch": torch.randn_like,
            "generator": lambda x: torch.randn(x.shape, generator=generator),
            "numpy": lambda x: torch.tensor(numbers.normal(size=x.shape)).float(),
            "forked": _forked_noise,
            "unseeded": lambda x: torch.tensor(np.random.default_rng().normal(size=x.shape)).float(),
        }[source]
        fit(Model(lambda model, batch: classify(model, (batch[0] + noise(batch[0]), batch[1]))))

    if source in ("numpy", "unseeded"):
        assert ("seed all" if source == "unseeded" else "draws random numbers") in why_inconclusive(job)
    else:
        matches(job)


def test_one_draw_for_the_whole_batch_hides_neither_a_match_nor_a_fault():
    def job(loss):
        return lambda: fit(Model(lambda m, b: loss(m, (b[0] * random.random() + torch.rand([]), b[1]))))

    matches(job(classify))
    assert only_finding(job(contrast(lambda _, x: x))).rule == "batch-coupled-loss"


class Stream(IterableDataset):
    """Endless, random, and different on each rank."""

    def __iter__(self):
        while True:
            row = torch.randn(6) + (dist.get_rank() if dist.is_initialized() else 0)
            yield row, row[:4].argmax()


def test_a_stream_in_workers_with_batches_of_a_local_class():
    def job():
        @dataclass
        class Example:
            features: torch.Tensor
            label: torch.Tensor

        class Examples(Stream):
            def __iter__(self):
                return (Example(*sample) for sample in super().__iter__())

        def collate(samples):
            return UserDict(enumerate(default_collate([(s.features, s.label) for s in samples])))

        fit(Model(), DataLoader(Examples(), 4, num_workers=1, collate_fn=collate, persistent_workers=True))

    assert matches(job).steps == 3


def test_several_training_loaders_and_a_short_last_window():
    def job():
        loaders = {"long": DataLoader(points(22), 4), "short": DataLoader(points(8), 2, shuffle=True)}
        model = Model(lambda m, b: classify(m, b["long"]) + classify(m, b["short"]))
        fit(model, loaders, accumulate_grad_batches=2)

    assert matches(job).steps == 2


def test_a_random_collate_function_is_not_run_again():
    def collate(samples):
        inputs, labels = default_collate(samples)
        return inputs + torch.randn_like(inputs), labels

    matches(lambda: fit(Model(), DataLoader(points(), 4, collate_fn=collate)))


def test_whole_batches_are_concatenated():
    def job(loss):
        batches = [default_collate(points()[start : start + 4]) for start in range(0, 64, 4)]
        return lambda: fit(Model(loss), DataLoader(batches, batch_size=None))

    matches(job(classify))
    assert only_finding(job(contrast(lambda _, x: x))).rule == "batch-coupled-loss"


def test_whole_batches_of_different_widths_cannot_be_joined():
    def job():
        batches = [tokens.expand(4, -1) for tokens in sentences()]
        fit(Model(lambda m, b: m.net(b).mean(), nn.Embedding(20, 4)), DataLoader(batches, batch_size=None))

    assert "shapes differ" in why_inconclusive(job)


def test_whole_batches_with_time_first_are_not_blamed_on_a_layer():
    def job():
        batches = list(torch.randn(8, 5, 3, 6, generator=torch.Generator().manual_seed(0)))
        net = nn.ModuleList([nn.Softmax(0), nn.Linear(6, 2)])
        fit(Model(lambda m, b: m.net[1](m.net[0](b)).square().mean(), net), DataLoader(batches, None))

    assert "first dimension may not be the samples" in why_inconclusive(job)


def test_a_step_that_cannot_take_a_larger_batch_is_inconclusive():
    reason = why_inconclusive(lambda: fit(Model(lambda m, b: classify(m, (b[0].view(4, 6), b[1])))))
    assert "raised RuntimeError at test_fairness.py" in reason


def test_ranks_with_the_same_samples_prove_nothing():
    assert "same samples" in why_inconclusive(
        lambda: fit(Model(), DataLoader(points(), 4), use_distributed_sampler=False)
    )


def test_a_recording_beyond_the_bound_is_inconclusive(monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 1000)
    assert "would record more than" in why_inconclusive(lambda: fit(Model()))


class Adversaries(Model):
    def __init__(self, reduce, through_lightning):
        super().__init__()
        self.automatic_optimization = False
        self.critic, self.reduce, self.through_lightning = nn.Linear(4, 1), reduce, through_lightning

    def training_step(self, batch, batch_idx):
        for optimizer, reduce in zip(self.optimizers(self.through_lightning), (torch.mean, self.reduce)):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(reduce(F.softplus(self.critic(self.net(batch[0])))))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        rate = 0.1 * self.trainer.world_size  # so the second loss is equal only if the weights are made so
        return [torch.optim.Adam(part.parameters(), rate) for part in (self.critic, self.net)]


def test_manual_optimization_with_two_optimizers():
    strategy = DDPStrategy(find_unused_parameters=True, process_group_backend="nccl")
    assert matches(lambda: fit(Adversaries(torch.mean, True), strategy=strategy)).steps == 6
    finding = only_finding(lambda: fit(Adversaries(torch.sum, False), strategy="ddp_find_unused_parameters_true"))
    assert finding.rule == "gradient-scale"


def test_a_sharded_strategy_runs_as_ddp_and_says_so():
    assert "fsdp" in matches(lambda: fit(Model(), strategy="fsdp", num_nodes=4)).notes[0]


def test_a_small_difference_in_one_step_with_no_other_sign_is_inconclusive():
    def loss(model, batch):
        hidden = model.net[0](batch[0])
        if model.trainer.world_size > 1 and model.global_step == 1:
            hidden.register_hook(lambda gradient: gradient * torch.linspace(1, 1.01, 12))
        return F.cross_entropy(model.net[1:](hidden), batch[1])

    assert "One step differs" in why_inconclusive(lambda: fit(Model(loss)))


def test_a_collate_function_that_reorders_does_not_put_the_blame_on_a_layer():
    def job():
        loader = DataLoader(points(), 4, collate_fn=lambda samples: default_collate(samples[::-1]))
        fit(Model(contrast(lambda _, x: x)), loader)

    assert only_finding(job).rule == "batch-coupled-loss"


def test_an_average_that_gloo_may_lack_works_on_a_strided_tensor():
    def loss(model, batch):
        centre = batch[0].view(-1, 2, 3).mean(0).T
        dist.all_reduce(centre, dist.ReduceOp.AVG)
        return classify(model, (batch[0] - centre.flatten(), batch[1]))

    matches(lambda: fit(Model(loss)))


GUARDED = {
    "strategy": lambda: {"strategy": guard.DDPGuardStrategy(fail_on="warning", find_unused_parameters=True)},
    "callback": lambda: {"callbacks": [guard.DDPGuard(fail_on="warning")]},
}


@pytest.mark.parametrize("way", GUARDED)
def test_a_script_that_has_the_guard_on(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matches(lambda: fit(Model(), **GUARDED[way]()), steps=2)
    local = only_finding(lambda: fit(Model(contrast(lambda _, x: x)), **GUARDED[way]()), steps=2)
    assert local.rule == "batch-coupled-loss" and list(tmp_path.iterdir()) == []
