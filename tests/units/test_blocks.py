import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import generator
from support.ranks import join_group, rank, world
from torch import nn

from lightning_ddp_guard import SyncBatchNorm, gather, global_mean
from lightning_ddp_guard.blocks.collectives import collective_device

WHOLE = torch.randn(9, 4, 3, generator=generator(0), dtype=torch.float64) * 3 + 50
SHARES = [(4, 5), (2, 0, 7)]


def on_ranks(launch, shares, compute):
    """`compute(rows)` on each rank's share, and on one process with all rows."""

    def job():
        join_group()
        return compute(WHOLE.split(shares if world() > 1 else 9)[rank()])

    return launch(job, ranks=len(shares)).finished().results, launch(job, ranks=1).finished().results[0]


def averaged_gradients(loss, parameters):
    flat = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters))])
    dist.all_reduce(flat)
    return flat / world()


@pytest.mark.parametrize("shares", SHARES)
def test_gather_has_the_gradient_of_one_process(launch, shares):
    def compute(rows):
        weight = torch.eye(3, dtype=torch.float64, requires_grad=True)
        everyone = gather((rows @ weight).transpose(1, 2))
        loss = torch.einsum("nab,mab->nm", everyone, everyone.flip(1)).mul(1e-4).logsumexp(1).mean()
        return everyone.detach(), averaged_gradients(loss, [weight])

    ranks, alone = on_ranks(launch, shares, compute)
    torch.testing.assert_close(ranks, [alone] * len(shares))


def test_gather_takes_scalars_and_any_dtype_and_refuses_other_rows(launch):
    def job():
        join_group()
        with pytest.raises(ValueError, match="first dimension only"):
            gather(torch.ones(2, 3 + rank()))
        return gather(torch.tensor(rank(), dtype=torch.int16)).tolist(), gather(torch.tensor([rank() == 1])).tolist()

    assert launch(job).finished().results == [([0, 1], [False, True])] * 2


def test_gather_takes_numbers_even_of_different_types(launch):
    def job():
        join_group()
        return [gather(pair[rank()]) for pair in ((2**60 + 1, 3), (0, 0.5), (True, False))], collective_device()

    expected = [torch.tensor([2**60 + 1, 3]), torch.tensor([0, 0.5]), torch.tensor([True, False])]
    for found, device in launch(job).finished().results:
        torch.testing.assert_close(found, expected)
        assert device == torch.device("cpu")


def test_without_a_group_the_blocks_are_plain():
    assert gather(WHOLE) is WHOLE and gather(3).tolist() == [3] and collective_device() == torch.device("cpu")
    with pytest.raises(TypeError, match="a tensor or a number"):
        gather("3")
    assert global_mean(torch.tensor(6.0), 3) == 2 and global_mean(torch.tensor(0.0), 0) == 0
    assert torch.equal(SyncBatchNorm(4).double()(WHOLE), nn.BatchNorm1d(4).double()(WHOLE))
    with pytest.raises(ValueError, match="summed loss"):
        global_mean(torch.ones(3), 3)


@pytest.mark.parametrize("shares", SHARES)
def test_global_mean_has_the_value_and_gradient_of_one_process(launch, shares):
    def compute(rows):
        weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
        loss = global_mean((rows * weight).square().sum(), len(rows))
        return loss.detach(), averaged_gradients(loss, [weight])

    ranks, alone = on_ranks(launch, shares, compute)
    torch.testing.assert_close(ranks, [alone] * len(shares))
    torch.testing.assert_close(alone[0], WHOLE.square().sum() / 9)


class ViaSuper(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class ViaFunctional(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training=True).sin()


def network():
    torch.manual_seed(0)
    plain = [nn.BatchNorm1d(4, momentum=None), nn.BatchNorm1d(4, affine=False, track_running_stats=False)]
    return nn.Sequential(nn.Conv1d(4, 4, 1), ViaSuper(4), ViaFunctional(4), *plain, SyncBatchNorm(4)).double()


@pytest.mark.parametrize("shares", SHARES)
def test_sync_batchnorm_equals_one_process(launch, shares):
    def compute(rows):
        model = SyncBatchNorm.convert_sync_batchnorm(network())
        output = model(rows)
        loss = global_mean((output * rows).sin().sum(), len(rows))
        return gather(output.detach()), averaged_gradients(loss, model.parameters()), list(model.buffers())

    ranks, alone = on_ranks(launch, shares, compute)
    torch.testing.assert_close(ranks, [alone] * len(shares))
    assert torch.equal(alone[0], network()(WHOLE))


def test_conversion_keeps_keys_parameters_and_classes():
    model = network()
    keys, parameters = list(model.state_dict()), list(map(id, model.parameters()))
    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert list(model.state_dict()) == keys and list(map(id, model.parameters())) == parameters
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(again[1], ViaSuper) and isinstance(again[1], SyncBatchNorm)
        assert torch.equal(again(WHOLE), network()(WHOLE))
