import copy
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import jobs
from support import simulated_gpu as gpu
from support.ranks import rank
from torch import nn

from lightning_ddp_guard import SyncBatchNorm, gather, global_mean
from lightning_ddp_guard.blocks.collectives import collective_device, stack_from_ranks
from lightning_ddp_guard.taps import fingerprint

pytestmark = gpu.needed


def on_gpus(launch, compute, backend="nccl", ranks=2):
    def job():
        gpu.join_group(backend)
        return compute()

    return launch(job, ranks=ranks).finished().results


# The simulation itself


def test_a_trainer_learns_what_it_learns_on_the_cpu(launch):
    torch.ones(1, requires_grad=True).sum().backward()  # autograd now has its threads, before the fork

    def job(trained):
        model = jobs.Validating(nn.BatchNorm1d(12))
        before = list(model.parameters())
        weights = trained(model, jobs.shuffled(), jobs.held_out(), stock=True)["weights"]
        assert all(one is other for one, other in zip(before, model.parameters()))
        return weights, gpu.spent.kernels > 0

    simulated = launch(lambda: job(gpu.trained)).finished().results
    real = launch(lambda: job(jobs.trained)).finished().results
    torch.testing.assert_close(simulated, [(weights, True) for weights, _ in real], atol=1e-5, rtol=1e-5)


def test_device_tensors_can_be_copied_saved_and_loaded(launch):
    def compute():
        values = torch.arange(4.0, device=gpu.DEVICE)[1:]
        torch.save(values, "values.pt")
        copies = copy.deepcopy(values), torch.load("values.pt")
        values.zero_()
        return [(str(tensor.device), tensor.tolist()) for tensor in copies]

    assert on_gpus(launch, compute, ranks=1) == [[(gpu.DEVICE, [1, 2, 3])] * 2]


def test_the_host_runs_ahead_of_a_late_peer_and_nccl_refuses_host_tensors(launch):
    def compute():
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))
        while rank() == 1 and not os.path.exists("ahead"):
            time.sleep(0.01)
        with gpu.counting() as cost:
            values = torch.ones(2, device=gpu.DEVICE)
            dist.all_reduce(values)
            dist.all_reduce(values)
            total = (values * 3).sum()
        open("ahead", "w").close()
        return dist.group.WORLD._get_sequence_number_for_group(), cost.kernels, cost.syncs, total.item()

    assert on_gpus(launch, compute) == [(2, 5, 0, 24)] * 2


@pytest.mark.parametrize("fault", ["mismatch", "death"])
def test_a_collective_without_its_match_holds_the_next_read(launch, fault):
    def job():
        gpu.join_group()
        dist.barrier()
        if fault == "death" and rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        values = torch.ones(1 + rank(), device=gpu.DEVICE)
        work = dist.all_reduce(values, async_op=True)
        work.wait()

        def read():
            values.sum().item()

        threads = [threading.Thread(target=f) for f in (read, torch._C._distributed_c10d._dump_nccl_trace_json)]
        syncs = gpu.spent.syncs
        for thread in threads:
            thread.start()
        while gpu.spent.syncs == syncs:
            time.sleep(0.01)
        threads[0].join(0.3)
        stack = sys._current_frames()[threads[0].ident]
        return work.is_completed(), [thread.is_alive() for thread in threads], stack.f_code.co_name

    assert launch(job).results[0] == (False, [True, True], "read")


# The blocks


@pytest.mark.parametrize(("backend", "device"), [("nccl", gpu.DEVICE), ("cpu:gloo,simgpu:nccl", "cpu")])
def test_gather_answers_where_it_was_asked_with_gradients(launch, backend, device):
    def compute():
        assert collective_device() == torch.device(device)
        found = []
        for home in ("cpu", gpu.DEVICE):
            rows = torch.full((1 + rank(),), rank() + 1.0, device=home, requires_grad=True)
            everyone = gather(rows)
            everyone.square().sum().backward()
            stacked = stack_from_ranks(rows[0])
            assert everyone.device == rows.grad.device == stacked.device == rows.device
            found.append((everyone.tolist(), rows.grad.tolist(), stacked.tolist()))
        assert gather(rank()).is_cpu
        return found, gather(rank() + 0.5).tolist()

    expected = [([([1, 2, 2], gradient, [1, 2])] * 2, [0.5, 1.5]) for gradient in ([4], [8, 8])]
    assert on_gpus(launch, compute, backend) == expected


def test_global_mean_takes_host_values_and_waits_only_for_a_host_total(launch):
    def compute():
        count, found = 1 + 2 * rank(), []
        for home in (gpu.DEVICE, "cpu"):
            for given in (count, torch.tensor(count), torch.tensor([count], device=gpu.DEVICE)):
                total = torch.tensor(2.0 + 2 * rank(), device=home, requires_grad=True)
                with gpu.counting() as cost:
                    mean = global_mean(total, given)
                    mean.backward()
                assert mean.device == total.device and (home == "cpu" or cost.syncs == 0)
                found.append((mean.item(), total.grad.item()))
        return found

    assert on_gpus(launch, compute) == [[(1.5, 0.5)] * 6] * 2


def test_sync_batchnorm_never_makes_the_host_wait(launch):
    whole = torch.randn(6, 3, 2, generator=jobs.generator(0))

    def compute():
        layer, rows = SyncBatchNorm(3).to(gpu.DEVICE), whole.split([2, 4])[rank()].to(gpu.DEVICE).requires_grad_()
        with gpu.counting() as cost:
            layer(rows).sin().sum().backward()
        assert cost.syncs == 0
        return rows.grad.cpu()

    alone = whole.clone().requires_grad_()
    nn.BatchNorm1d(3)(alone).sin().sum().backward()
    torch.testing.assert_close(torch.cat(on_gpus(launch, compute)), alone.grad)


# The fingerprint


def test_600_tiny_tensors_take_30_kernels_and_one_wait(launch):
    tensors = [torch.randn(shape, generator=jobs.generator(seed)) for seed in range(300) for shape in ((8, 8), (3,))]

    def compute():
        moved = [tensor.to(gpu.DEVICE) for tensor in tensors]
        with gpu.counting() as cost:
            return fingerprint.digests(moved), cost

    [(found, cost)] = on_gpus(launch, compute, ranks=1)
    assert found == fingerprint.digests(tensors, as_on_device=True)
    assert cost.kernels <= 30 and cost.syncs == 1


def test_large_tensors_are_not_copied_whole_and_a_full_device_raises(launch):
    def compute():
        matrix = torch.rand(2100, 3001, generator=jobs.generator(0)).to(gpu.DEVICE)
        turned, size = matrix.T, matrix.numel()
        dense = turned.contiguous()
        with gpu.out_of_memory(above=17_000_000), gpu.counting() as cost:
            assert len(set(fingerprint.digests([turned, dense]))) == 1
            for blocks in (1, 7):
                assert fingerprint.block_digests(turned, 5, size, blocks) == fingerprint.block_digests(
                    dense, 5, size, blocks
                )
        with gpu.out_of_memory(), pytest.raises(torch.OutOfMemoryError):
            fingerprint.digests([matrix])
        return cost.syncs

    assert on_gpus(launch, compute, ranks=1) == [5]
