"""Faults in plain loops: the rule, the cause, the user's line, and a fix in plain torch."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import Feed, Rows, generator
from support.loops import epochs_of, evaluate, loss_of, loud, net, sgd, sharded, step, train, watched, wrapped
from support.ranks import rank, source_at, world
from torch import nn
from torch.utils.data import DataLoader, random_split

import lightning_ddp_guard as guard


def test_a_missing_set_epoch_stops_every_rank(launch):
    def script():
        model, loader = wrapped(), sharded(num_workers=1)
        optimizer = sgd(model)
        for _ in range(3):
            for batch in loader:
                step(optimizer, loss_of(model, batch))

    run = launch(watched(script)).stopped()
    found = run.finding("repeated-epoch-order")
    assert loud(run) == {"repeated-epoch-order"} and found["epoch"] == 1
    assert "sampler.set_epoch(epoch)" in found["fix"] and source_at(found) == "for batch in loader:"


def test_an_endless_loader_whose_epoch_is_set_once(launch):
    def script():
        model, loader = wrapped(), sharded()
        loader.sampler.set_epoch(0)
        optimizer, batches = sgd(model), iter(loader)
        for _ in range(20):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            step(optimizer, loss_of(model, batch))

    assert loud(launch(watched(script)).stopped()) == {"repeated-epoch-order"}


@pytest.mark.parametrize(
    ("loader", "rule", "fix"),
    [
        (lambda: DataLoader(Rows(), 8, shuffle=True), "duplicated-data", "DistributedSampler"),
        (lambda: DataLoader(Feed(by_rank=False), 8), "duplicated-data", "shard the stream"),
        (lambda: sharded(seed=rank()), "overlapping-shards", "same seed"),
        (lambda: sharded(Rows(96 - rank())), "mismatched-dataset", "same dataset"),
    ],
)
def test_shards(launch, loader, rule, fix):
    run = launch(watched(lambda: train(loader=loader()) and None))
    assert loud(run) == {rule} and fix in run.finding(rule)["fix"]


def test_a_split_of_each_ranks_own_and_an_evaluation_that_drops_samples(launch):
    def script():
        trained, held_out = random_split(Rows(200), [150, 50], generator(rank()))
        validation = DataLoader(held_out, 8, drop_last=True)
        evaluate(train(loader=sharded(trained), epochs=1), validation)
        dist.destroy_process_group()

    run = launch(watched(script, fail_on="never")).finished()
    assert {"split-leak", "dropped-samples"} <= loud(run)
    assert "random_split" in source_at(run.finding("split-leak"))


class Queue(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.net, self.share, self.at = net(nn.BatchNorm1d(8)), share, 0
        self.register_buffer("bank", torch.randn(64, 4))

    def forward(self, x):
        keys = self.net(x)
        logits, new = keys @ self.bank.clone().T, self.share(keys.detach())
        self.bank[self.at : self.at + len(new)] = new
        self.at = (self.at + len(new)) % 64
        return logits


def test_a_local_queue_and_small_batchnorm(launch):
    run = launch(watched(lambda: train(wrapped(Queue(torch.clone))))).stopped()
    queue, norm = run.finding("ungathered-queue"), run.finding("unsynced-batchnorm")
    assert loud(run) == {"ungathered-queue", "unsynced-batchnorm"}
    assert "overwritten" in queue["ranks"]["1"] and source_at(queue).startswith("self.bank[")
    assert norm["subject"] == "net.1"


def test_a_gathered_queue_and_synchronised_batchnorm_are_quiet(launch):
    model = guard.SyncBatchNorm.convert_sync_batchnorm
    run = launch(watched(lambda: train(wrapped(model(Queue(guard.gather)))) and None)).quiet()
    assert run.status("ungathered-queue") == run.status("unsynced-batchnorm") == "passed"


@pytest.mark.parametrize(("rate", "fires"), [(0.1, True), (0.4, False)])
def test_the_rate_against_a_reference_counts_accumulation(launch, rate, fires):
    def script():
        model = wrapped()
        optimizer = sgd(model, lr=rate)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min(1, (at + 1) / 500))
        for count, batch in enumerate(epochs_of(sharded()), 1):
            with model.no_sync() if count % 2 else contextlib.nullcontext():
                loss_of(model, batch).backward()
            if count % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                warm_up.step()

    run = launch(watched(script, reference_lr=0.1, reference_batch_size=8))
    assert run.status("unscaled-lr") == ("fired" if fires else "passed")
    assert "global batch 32 (8 x 2 ranks x 2 accumulated)" in run.logs[0]
    if fires:
        assert "global batch of 32" in run.finding("unscaled-lr")["message"]


@pytest.mark.parametrize(("configured", "start"), [(0.2, 0.001), (0.1, 0.1)])
def test_a_warm_up_by_hand_is_not_taken_for_the_peak(launch, configured, start):
    def script():
        model = wrapped()
        optimizer = sgd(model, lr=configured)
        for count, batch in enumerate(epochs_of(sharded())):
            optimizer.param_groups[0]["lr"] = start + (0.2 - start) * count / 1000
            step(optimizer, loss_of(model, batch))

    run = launch(watched(script, reference_lr=0.1, reference_batch_size=8)).quiet()
    assert run.report["checks"]["unscaled-lr"]["reason"] == "the learning rate had not reached its peak"


def test_a_gather_without_gradient(launch):
    def script():
        model = wrapped()
        optimizer = sgd(model)
        for x, *_ in epochs_of(sharded()):
            own = model(x)
            parts = [torch.empty_like(own) for _ in range(world())]
            dist.all_gather(parts, own)
            step(optimizer, F.cross_entropy(own @ torch.cat(parts).T, torch.arange(len(x))))

    run = launch(watched(script)).finished()
    assert loud(run) == {"gather-without-gradient"}
    assert source_at(run.finding("gather-without-gradient")) == "dist.all_gather(parts, own)"


def in_pieces(last_is_synced):
    model = wrapped()
    optimizer = sgd(model)
    for x, y, _ in epochs_of(sharded()):
        pieces = list(zip(x.chunk(2 + 2 * rank()), y.chunk(2 + 2 * rank())))
        for piece in pieces:
            with contextlib.nullcontext() if piece is pieces[-1] and last_is_synced else model.no_sync():
                loss = loss_of(model, piece)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_uneven_accumulation_is_a_note(launch):
    run = launch(watched(lambda: in_pieces(True))).finished()
    assert "from 2 to 4 backward passes" in run.finding("uneven-accumulation")["message"]
    assert run.status("unsynced-gradients") == "passed"


def around_the_wrapper():
    model = wrapped()
    train(model.module, optimizer=sgd(model))


def one_of_two_around_its_wrapper():
    body, head = wrapped(nn.Linear(6, 6)), wrapped()
    optimizer = sgd(body, head)
    for x, y, _ in epochs_of(sharded()):
        step(optimizer, loss_of(head, (body.module(x), y)))


def head_beside_the_wrapper(own_optimizer):
    body, head = wrapped(), nn.Linear(4, 4)
    optimizers = [sgd(body), sgd(head)] if own_optimizer else [sgd(body, head)]
    for x, y, _ in epochs_of(sharded()):
        loss_of(head, (body(x), y)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def unfrozen_after_the_wrap():
    model = net()
    model[0].requires_grad_(False)
    model = wrapped(model)
    train(model.requires_grad_())


@pytest.mark.parametrize(
    ("script", "cause", "fix"),
    [
        (lambda: in_pieces(False), "under no_sync", "outside no_sync"),
        (around_the_wrapper, "around DDP", "not its .module"),
        (one_of_two_around_its_wrapper, "around DDP", "not its .module"),
        (lambda: head_beside_the_wrapper(False), "not parameters of", "DistributedDataParallel wraps"),
        (lambda: head_beside_the_wrapper(True), "not parameters of", "DistributedDataParallel wraps"),
        (unfrozen_after_the_wrap, "did not require gradients", "leave them trainable"),
        (lambda: train(net()), "DDP wraps no model", "DistributedDataParallel(model)"),
    ],
)
def test_gradients_that_are_never_averaged(launch, script, cause, fix):
    run = launch(watched(script)).stopped()
    found = run.finding("unsynced-gradients")
    assert cause in found["message"] and fix in found["fix"]
    assert loud(run) <= {"unsynced-gradients", "diverged-weights"}
    assert found["location"]


def test_a_model_that_is_never_wrapped_is_found_in_a_job_of_one_epoch(launch):
    def script():
        train(net(), epochs=1)
        dist.destroy_process_group()

    assert loud(launch(watched(script)).stopped()) == {"unsynced-gradients", "diverged-weights"}


def spoilt_by(spoil):
    model = wrapped()
    optimizer = sgd(model)
    for count, batch in enumerate(epochs_of(sharded()), 1):
        step(optimizer, loss_of(model, batch))
        if rank() == 2 and count == 3:
            spoil(model, optimizer)


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda model, _: model.module[0].bias.data.add_(1e-3), "diverged-weights"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=0.5), "diverged-optimizer"),
    ],
)
def test_a_rank_that_drifts_is_named(launch, spoil, rule):
    run = launch(watched(lambda: spoilt_by(spoil)), ranks=3).stopped()
    assert run.findings(least="warning")[0]["rule"] == rule and set(run.finding(rule)["ranks"]) == {"0-1", "2"}


def test_a_loss_that_turns_infinite(launch):
    def script():
        model = wrapped()
        optimizer = sgd(model)
        for count, batch in enumerate(epochs_of(sharded())):
            step(optimizer, loss_of(model, batch) + (math.inf if rank() and count == 4 else 0))

    assert "on rank 1, at step 4 " in launch(watched(script)).finding("non-finite-loss")["message"]
