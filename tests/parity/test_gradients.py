"""The tolerances, on gradients made by hand."""

import pytest
import torch

from lightning_ddp_guard.preflight.compare.gradients import GradientComparison, distances
from lightning_ddp_guard.preflight.record.store import DiskStore, pack

WEIGHT = torch.linspace(-1, 1, 1000)
RIPPLE = torch.sin(torch.arange(1000.0))


@pytest.fixture
def compare(tmp_path):
    store = DiskStore(tmp_path)

    def compare(alone, ranks, repeated=None):
        def against(other):
            return distances(store, *({n: store.put(pack(t)) for n, t in side.items()} for side in (alone, other)))

        return GradientComparison(against(ranks), 3e-5, repeated and against(repeated))

    return compare


def test_a_gradient_that_is_all_rounding_or_absent_is_no_difference(compare):
    alone = {"weight": WEIGHT, "bias": RIPPLE * 1e-8}
    assert not compare(alone, {"weight": WEIGHT, "bias": RIPPLE * -1e-8, "unused": torch.zeros(3)}).differs


def test_one_small_tensor_is_not_drowned_by_the_large_ones(compare):
    comparison = compare(*({"weight": WEIGHT, "gain": torch.tensor([gain])} for gain in (1e-3, 1.1e-3)))
    assert comparison.error < comparison.allowed
    assert [pair.name for pair in comparison.outliers()] == ["gain"]
    assert comparison.constant_factor() is None


def test_measured_noise_excuses_an_error_of_its_own_size_only(compare):
    alone, repeated = {"weight": WEIGHT}, {"weight": WEIGHT - RIPPLE * 1e-3}
    assert compare(alone, {"weight": WEIGHT + RIPPLE * 1e-3}).differs
    assert not compare(alone, {"weight": WEIGHT + RIPPLE * 1e-3}, repeated).differs
    assert compare(alone, {"weight": WEIGHT + RIPPLE * 1e-2}, repeated).differs


def test_a_factor_may_cover_a_part_of_the_model_but_must_cover_it_exactly(compare):
    alone = {"encoder": WEIGHT, "head": RIPPLE}
    assert compare(alone, alone | {"encoder": WEIGHT / 4}).constant_factor() == pytest.approx(0.25)
    assert compare(alone, alone | {"encoder": WEIGHT / 4 + RIPPLE / 100}).constant_factor() is None


def test_a_nan_on_the_ranks_alone_is_a_difference(compare):
    comparison = compare({"weight": WEIGHT}, {"weight": WEIGHT * torch.nan})
    assert comparison.differs and comparison.constant_factor() is None


def test_a_sample_is_stored_without_the_dataset_that_it_is_a_view_of(tmp_path):
    store, sample = DiskStore(tmp_path), torch.randn(1000, 100).bfloat16()[:4, 7]
    assert len(pack(sample)) < 500 and torch.equal(store.get(store.put(pack(sample))), sample)
