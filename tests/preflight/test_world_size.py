"""Sizes and rates are judged for the real job, and only as far as two ranks can tell."""

import pytest
import torch.distributed as dist
from parity.kit import Model, fit, network, points
from preflight.scripts import first_answer, loud, on_gpu, sharded, start, train
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard.checks.defaults import reference as parse_reference


def with_batchnorm(batch_of):
    def job():
        start()
        loader = sharded(512, batch_of(dist.get_world_size()))
        train(model=on_gpu(network(nn.BatchNorm1d(12))), loader=loader)

    return job


@pytest.mark.parametrize(
    ("batch_of", "severity", "words"),
    [(lambda ranks: 64 // ranks, "warning", "from 4 samples"), (lambda ranks: 32, "info", "from 32 samples")],
    ids=["global batch", "batch of a rank"],
)
def test_batchnorm_is_judged_at_the_real_batch(batch_of, severity, words):
    (finding,) = first_answer(with_batchnorm(batch_of), world_size=16)[0].findings
    assert (finding.rule, finding.severity) == ("unsynced-batchnorm", severity) and words in finding.message


@pytest.mark.parametrize(
    ("rate_of", "rules", "is_noted"),
    [
        (lambda ranks: 0.02, {"unscaled-lr"}, False),  # right for the two ranks that run
        (lambda ranks: 0.01 * ranks, set(), False),
        (lambda ranks: 0.01 * ranks**0.3, set(), True),
    ],
    ids=["constant", "proportional", "neither"],
)
def test_the_rate_is_extrapolated_only_where_its_law_was_seen(rate_of, rules, is_noted):
    def job():
        start()
        train(lr=rate_of(dist.get_world_size()))

    answer, _ = first_answer(job, world_size=64, reference=parse_reference(0.01, 4))
    assert loud(answer.findings) == rules
    assert any("neither constant nor proportional" in note for note in answer.notes) == is_noted


def test_a_trainer_declares_its_world_size():
    answer, run = first_answer(
        lambda: fit(Model(), DataLoader(points(512), 4, shuffle=True), devices=8, num_nodes=4),
        reference=parse_reference(0.01, 8),
    )
    (finding,) = answer.findings
    assert (run.declared_ranks, finding.rule) == (32, "unscaled-lr") and "128" in finding.message
