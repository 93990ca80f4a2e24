"""Parity of plain loops, of steps that draw random numbers, and of printed numbers."""

import linecache

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity.kit import matches, only_finding, points, why_inconclusive
from preflight.scripts import classify, on_gpu, sharded, start, train

import lightning_ddp_guard as guard


def contrast(gather):
    def loss(model, inputs, _):
        left, right = gather(F.normalize(model(torch.stack([inputs, inputs.flip(1)], 1)), dim=-1)).unbind(1)
        return F.cross_entropy(left @ right.T * 5, torch.arange(len(left), device="cuda"))

    return loss


def test_local_negatives_are_found_and_gathered_ones_match():
    assert only_finding(lambda: train(contrast(lambda x: x))).rule == "batch-coupled-loss"
    assert matches(lambda: train(contrast(guard.gather))).steps == 3


def denoise(model, inputs, _):
    level, noise = torch.randint(1, 9, (len(inputs), 1), device="cuda") / 9, torch.randn_like(inputs)
    return F.mse_loss(model(inputs + level * noise), noise[:, :4])


def mask(model, inputs, labels):
    return classify(model, F.dropout(inputs, 0.2) * (torch.rand(inputs.shape) > 0.3), labels)


@pytest.mark.parametrize("loss", [denoise, mask])
def test_each_samples_draws_are_replayed(loss):
    assert matches(lambda: train(loss)).gradient_error < 1e-5
    assert only_finding(lambda: train(lambda *step: loss(*step) * dist.get_world_size())).rule == "gradient-scale"


def test_draws_that_cannot_be_replayed_are_no_mismatch():
    def loss(model, inputs, labels):
        return classify(model, inputs + torch.from_numpy(np.random.rand(*inputs.shape)).float(), labels)

    assert "random numbers" in why_inconclusive(lambda: train(loss))


@pytest.mark.parametrize("keeps_the_global_batch", [True, False])
def test_a_loop_that_draws_its_own_batches(keeps_the_global_batch):
    def job():
        start()
        model, (inputs, labels) = on_gpu(), map(torch.stack, zip(*points(512)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        window = 4 // dist.get_world_size() if keeps_the_global_batch else 1
        while True:
            for micro_step in range(window):
                model.require_backward_grad_sync = micro_step == window - 1
                chosen = torch.randint(len(inputs), (4,))
                (classify(model, inputs[chosen].cuda(), labels[chosen].cuda()) / window).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert matches(job).steps == 3


def evaluating(combine):
    """`combine(total, count, size)` gives the number to print."""

    @torch.no_grad()
    def evaluate(model):
        loader, total, count = sharded(24), torch.zeros(()), torch.zeros(())
        for inputs, labels in loader:
            total += F.cross_entropy(model.module(inputs), labels, reduction="sum")
            count += len(labels)
        value = combine(total, count, len(loader.dataset))
        if dist.get_rank() == 0:
            print(f"{dist.get_world_size()} GPUs, batch {8 // dist.get_world_size()}, val_loss {value:.5f}")

    return lambda: train(after_epoch=evaluate)


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


@pytest.mark.parametrize(
    ("combine", "relation"),
    [
        (lambda total, count, size: total / size, "share of a total"),
        (lambda total, count, size: total / count, "share of the evaluation"),
        (lambda total, count, size: summed(total / count), "sum of the ranks' means"),
        (lambda total, count, size: summed(total) / size / dist.get_world_size(), "1/N"),
    ],
)
def test_a_printed_number_in_an_exact_relation_is_named_with_its_line(combine, relation):
    finding = only_finding(evaluating(combine))
    file, line = finding.location.rsplit(":", 1)
    assert (finding.rule, finding.subject) == ("metric-parity", "val_loss") and relation in finding.message
    assert "print(" in linecache.getline(file, int(line))


def test_a_reduced_number_and_sizes_that_follow_the_ranks_are_fine():
    assert matches(evaluating(lambda total, count, size: summed(total) / summed(count))).printed == 3


def test_a_ranks_own_training_loss_is_fine():
    def loss(model, inputs, labels):
        print(f"loss {(value := classify(model, inputs, labels)).item():.4f}")
        return value

    assert matches(lambda: train(loss)).printed
