"""The CUDA and NCCL paths on real cards: `make test-gpu`. CUDA is touched only inside the ranks, which are forks."""

import os
import signal
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from support.faults import At
from support.jobs import Classifier, Validating, fit, generator, held_out, shuffled, trained
from support.ranks import rank, run_command, world
from torch import nn

from lightning_ddp_guard import SyncBatchNorm, gather, global_mean
from lightning_ddp_guard.taps import fingerprint
from lightning_ddp_guard.taps.collective_log import CollectiveLog
from lightning_ddp_guard.taps.tap import Account, Meter, Taps

CARDS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not CARDS, reason="torch sees no CUDA device")
two_cards = pytest.mark.skipif(CARDS < 2, reason="NCCL needs a card for each rank, and there are fewer than two")
backends = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=two_cards)])


def card(index=None):
    return torch.device("cuda", (rank() if index is None else index) % CARDS)


class SharedCards(pl.accelerators.CUDAAccelerator):
    """Under gloo, two ranks can share one."""

    parse_devices = staticmethod(int)

    @staticmethod
    def get_parallel_devices(devices):
        return [card(index) for index in range(devices)]


def on_cards(backend, **guarded):
    return {"accelerator": SharedCards(), "guarded": {"process_group_backend": backend, **guarded}}


def join(backend):
    torch.cuda.set_device(card())
    dist.init_process_group(backend, rank=rank(), world_size=world())


def test_the_fingerprint_is_the_one_worked_out_on_the_host(launch):
    def job():
        matrix = torch.randn(2100, 3001, generator=generator(0))
        tensors = [matrix, matrix.T, matrix[:7].half(), matrix[:7].bfloat16(), matrix[0] > 0, matrix[0, 0], matrix[:0]]
        moved = [tensor.to(card()) for tensor in tensors]
        before = fingerprint.digests(moved)
        assert before == fingerprint.digests(tensors, as_on_device=True)
        moved[0].view(torch.int32)[1000, 1000] ^= 1
        assert fingerprint.digests(moved[:1]) != before[:1]

    launch(job, ranks=1).finished()


@backends
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_healthy_job_keeps_its_weights(launch, backend, precision):
    def job(stock):
        options = on_cards(backend) | {"precision": precision, "stock": stock}
        return trained(Validating(nn.BatchNorm1d(12)), shuffled(256, 16), held_out(), **options)["weights"]

    assert launch(lambda: job(False)).quiet().results == launch(lambda: job(True)).finished().results


@backends
def test_no_synchronisation_between_audits(launch, backend):
    def job(stock):
        mode = torch.cuda.set_sync_debug_mode
        span = [At("on_train_batch_start", None, step, lambda m=m: mode(m)) for step, m in ((16, 1), (30, 0))]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(Classifier(), shuffled(512), max_epochs=1, callbacks=span, stock=stock, **on_cards(backend))
        return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)

    assert launch(lambda: job(False)).quiet().results == launch(lambda: job(True)).finished().results


@backends
def test_one_flipped_bit_is_found(launch, backend):
    model = Classifier()
    flip = At("on_train_batch_end", 1, 4, lambda: model.head.bias.data.view(torch.int32)[0].bitwise_xor_(1))
    run = launch(lambda: fit(model, callbacks=[flip], **on_cards(backend))).stopped()
    assert run.finding("diverged-weights")["subject"] == "head.bias"


@backends
@pytest.mark.parametrize("rows", [(2, 4), (0, 6)])
def test_fused_sync_batchnorm_has_the_gradients_of_one_process(launch, backend, rows):
    whole = torch.randn(6, 3, 5, generator=generator(0))

    def gradient(layer, values):
        layer.to(card())(values := values.to(card()).requires_grad_()).sin().sum().backward()
        return values.grad.cpu(), layer.running_var.cpu()

    def job():
        join(backend)
        alone, variance = gradient(nn.BatchNorm1d(3), whole)
        found = gradient(SyncBatchNorm(3), whole.split(rows)[rank()])
        torch.testing.assert_close(found, (alone.split(rows)[rank()], variance), atol=1e-5, rtol=1e-4)

    launch(job).finished()


@pytest.mark.parametrize("blocking", ["0", "1"])
def test_nccl_numbers_its_collectives(launch, blocking):
    def job():
        join("nccl")
        (log := CollectiveLog()).attach(Taps(Account(Meter(), print)))
        dist.all_reduce(torch.ones(3, device=card()))
        dist.broadcast(torch.ones(1, device=card()), 0)
        [(start, *calls)] = log.issued().values()
        return [(call.number - start.number, call.operation) for call in calls]

    run = launch(job, ranks=1, env={"TORCH_NCCL_BLOCKING_WAIT": blocking}).finished()
    assert run.results == [[(1, "all_reduce"), (2, "broadcast")]]


@backends
def test_the_blocks_take_host_values(launch, backend):
    def job():
        join(backend)
        mean = global_mean(torch.tensor(2.0 + 2 * rank(), device=card()), 1 + 2 * rank())
        return gather(rank()).tolist(), gather(torch.ones(1 + rank())).tolist(), mean.item()

    assert launch(job).finished().results == [([0, 1], [1, 1, 1], 1.5)] * 2


@two_cards
@pytest.mark.parametrize("blocking", ["0", "1"])
def test_a_lone_collective_on_nccl_ends_the_job(launch, blocking):
    def job():
        alone = At("on_train_batch_end", 0, 3, lambda: dist.all_reduce(torch.ones(1 << 20, device=card())))
        fit(Classifier(), callbacks=[alone], **on_cards("nccl", hang_timeout=5))

    run = launch(job, env={"TORCH_NCCL_BLOCKING_WAIT": blocking})
    assert "test_real_device.py" in run.finding("collective-mismatch")["ranks"]["0"]
    assert all(code or error for code, error in zip(run.exit_codes, run.errors))


@two_cards
def test_the_survivor_of_a_dead_rank_ends(launch):
    kill = At("on_train_batch_start", 1, 2, lambda: os.kill(os.getpid(), signal.SIGKILL))
    run = launch(lambda: fit(Classifier(), callbacks=[kill], **on_cards("nccl", hang_timeout=5)))
    assert run.finding("stalled-rank")["subject"] == "rank 1" and (run.exit_codes[0] or run.errors[0])


@two_cards
@pytest.mark.parametrize(("arguments", "code"), [([], 1), (["--fixed"], 0)])
def test_parity_on_the_cards(tmp_path, arguments, code):
    script = Path(__file__).parents[2] / "examples" / "local_negatives.py"
    command = [sys.executable, "-m", "lightning_ddp_guard.cli", "parity", "--accelerator", "gpu", script, *arguments]
    done = run_command(command, tmp_path)
    assert done.returncode == code, done.stdout
