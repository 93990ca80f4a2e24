import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import generator
from support.ranks import join_group, rank, world
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ddp_guard import SyncBatchNorm, gather, global_mean
from lightning_ddp_guard.blocks import batchnorm_kernels
from lightning_ddp_guard.blocks.batchnorm import SynchronisedStatistics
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


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rows_of(x):
    """Channels last, as a matrix. CUDA's kernels take neither an empty input nor one with gaps."""
    assert x.numel() and (x.is_contiguous() or x.movedim(1, -1).is_contiguous())
    return wide(x).movedim(1, -1).reshape(-1, x.shape[1])


def shaped_like(rows, x):
    return torch.empty_like(x).copy_(rows.view(x.movedim(1, -1).shape).movedim(-1, 1))


def batch_norm_stats(x, eps):
    return rows_of(x).mean(0), (rows_of(x).var(0, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, spreads, running_mean, running_var, momentum, eps, counts):
    """Rank by rank and with a whole number as the count so far, as on CUDA: it fails on zeros where that does."""
    assert counts.dtype == running_mean.dtype == means.dtype == wide(x).dtype and counts.dim() == 1
    mean, squares, seen = 0, 0, 0
    for theirs, spread, count in zip(means, spreads, counts):
        share = count / (seen + count)
        squares = squares + (spread**-2 - eps) * count + (theirs - mean) ** 2 * seen * share
        mean, seen = mean + (theirs - mean) * share, int(seen + count)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(squares / (seen - 1), momentum)
    return mean, (squares / seen + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, spread, eps):
    normal = (rows_of(x) - mean) * spread
    return shaped_like(normal * (1 if weight is None else weight) + (0 if bias is None else bias), x)


def batch_norm_backward_reduce(gradient, x, mean, spread, weight, for_input, for_weight, for_bias):
    assert gradient.dtype == x.dtype and (weight is not None or not (for_weight or for_bias))
    plain, centred = rows_of(gradient).sum(0), (rows_of(gradient) * (rows_of(x) - mean)).sum(0)
    return plain, centred, centred * spread if for_weight else None, plain.clone() if for_bias else None


def batch_norm_backward_elemt(gradient, x, mean, spread, weight, plain, centred, counts):
    assert counts.dtype == torch.int32 and counts.is_contiguous() and (weight is None or weight.dtype == mean.dtype)
    rows = rows_of(gradient) - (plain + (rows_of(x) - mean) * spread**2 * centred) / counts.sum()
    return shaped_like(rows * spread * (1 if weight is None else weight), x)


FUSED = [batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt]
FUSED += [batch_norm_backward_reduce, batch_norm_backward_elemt]


@pytest.fixture(params=["portable", "fused"])
def launch_kernels(request, launch):
    """`launch`, and once more with ranks that take CUDA's path through the kernels above."""

    def fused(job, **options):
        def with_kernels():
            library = torch.library.Library("aten", "IMPL")
            for kernel in FUSED:
                library.impl(kernel.__name__, kernel, "CPU")
            batchnorm_kernels.FUSED_DEVICES.add("cpu")
            return job()

        return launch(with_kernels, **options)

    return fused if request.param == "fused" else launch


@pytest.mark.parametrize("shares", [*SHARES, (0, 1, 8)])
def test_sync_batchnorm_equals_one_process(launch_kernels, shares):
    def compute(rows):
        model = SyncBatchNorm.convert_sync_batchnorm(network())
        output = model(rows)
        loss = global_mean((output * rows).sin().sum(), len(rows))
        return gather(output.detach()), averaged_gradients(loss, model.parameters()), list(model.buffers())

    ranks, alone = on_ranks(launch_kernels, shares, compute)
    torch.testing.assert_close(ranks, [alone] * len(shares))
    assert torch.equal(alone[0], network()(WHOLE))


@pytest.mark.parametrize("shares", SHARES)
def test_a_gradient_penalty_equals_one_process(launch_kernels, shares):
    def compute(rows):
        model, rows = SyncBatchNorm.convert_sync_batchnorm(network()), rows.clone().requires_grad_()
        score = (model(rows) * rows).sin().sum()
        slope, of_weight = torch.autograd.grad(score, [rows, model[1].weight], create_graph=True)
        penalty = global_mean(slope.square().sum() + of_weight.sum(), len(rows))
        return gather(slope.detach()), averaged_gradients(penalty, model.parameters())

    ranks, alone = on_ranks(launch_kernels, shares, compute)
    torch.testing.assert_close(ranks, [alone] * len(shares))


@pytest.mark.parametrize(
    ("dtype", "of_layer"), [(torch.half, torch.half), (torch.bfloat16, torch.float), (torch.float, torch.float)]
)
def test_sync_batchnorm_keeps_narrow_types_and_channels_last(launch_kernels, dtype, of_layer):
    # A rank has more values a channel than float16 can count.
    images, upstream = torch.randn(2, 4, 2, 190, 190, generator=generator(1)).add(0.1).to(dtype)

    def run(layer, x, gradient):
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        output = layer(x).mul_(2)
        output.backward(gradient)
        assert output.dtype == x.dtype and output.is_contiguous(memory_format=torch.channels_last)
        return output.detach().float(), x.grad.float(), layer.running_var.float()

    def job():
        join_group()
        share = slice(*[(0, 0), (0, 2), (2, 4)][rank()])
        return run(SyncBatchNorm(2).to(of_layer), images[share], upstream[share])

    outputs, gradients, variances = zip(*launch_kernels(job, ranks=3).finished().results)
    expected = run(nn.BatchNorm2d(2), images.float(), upstream.float())
    close = max(torch.finfo(dtype).eps, 1e-4)
    found = torch.cat(outputs), torch.cat(gradients), variances[0]
    torch.testing.assert_close(found, expected, rtol=close, atol=close)


@pytest.mark.parametrize("shares", [(0, 0), (0, 1)])
def test_next_to_no_samples_leave_everything_finite(launch_kernels, shares):
    def job():
        join_group()
        layer, rows = SyncBatchNorm(4), torch.ones(shares[rank()], 4, requires_grad=True)
        layer(rows).sum().backward()
        assert all(t.isfinite().all() for t in (rows.grad, layer.weight.grad, *layer.buffers()))
        return list(layer.buffers())

    torch.testing.assert_close(*launch_kernels(job).finished().results, rtol=0, atol=0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not op.__name__.startswith(("empty", "new_empty", "promote_types")):
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def test_sync_batchnorm_saves_only_its_input_and_launches_little(launch_kernels):
    def job():
        join_group()
        layer, rows, saved = SyncBatchNorm(4).double(), WHOLE.clone().requires_grad_(), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
        with hooks, Operations() as operations:
            layer(rows).backward(WHOLE)
        assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 4] == [rows.data_ptr()]
        assert "_local_scalar_dense" not in operations.names and "nonzero" not in operations.names
        if "cpu" in batchnorm_kernels.FUSED_DEVICES:
            assert {kernel.__name__ for kernel in FUSED} <= set(operations.names) and len(operations.names) <= 15
        assert len(operations.names) <= 32

    launch_kernels(job).finished()


def test_synchronised_statistics_serves_a_layer_that_was_not_converted(launch):
    def compute(rows):
        model = network()
        with SynchronisedStatistics(None) if world() > 1 else nullcontext():
            output = model(rows)
        return gather(output.detach()), list(model.buffers())

    ranks, alone = on_ranks(launch, SHARES[0], compute)
    torch.testing.assert_close(ranks, [alone] * 2)
    with SynchronisedStatistics(None):
        assert torch.equal(network()(WHOLE), alone[0])


def test_conversion_keeps_keys_parameters_and_classes():
    model = network()
    keys, parameters = list(model.state_dict()), list(map(id, model.parameters()))
    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert list(model.state_dict()) == keys and list(map(id, model.parameters())) == parameters
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(again[1], ViaSuper) and isinstance(again[1], SyncBatchNorm)
        assert torch.equal(again(WHOLE), network()(WHOLE))
