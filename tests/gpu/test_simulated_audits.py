"""What audits and repairs ask of a device."""

from contextlib import ExitStack

import lightning.pytorch as pl
import pytest
import torch
from support import simulated_gpu as gpu
from support.faults import At
from support.jobs import FIX, Classifier, Validating, held_out, shuffled
from support.ranks import rank
from torch import nn

from lightning_ddp_guard.engine.auditor import Auditor

pytestmark = gpu.needed


def test_a_healthy_job_keeps_its_weights(launch):
    def job(stock):
        return gpu.trained(Validating(nn.BatchNorm1d(12)), shuffled(64, 16), held_out(16), stock=stock)

    assert launch(lambda: job(False)).quiet().results == launch(lambda: job(True)).finished().results


class Spending(pl.Callback):
    def __init__(self):
        self.totals = []

    def on_train_batch_start(self, *_):
        self.totals.append((gpu.spent.kernels, gpu.spent.syncs))


def test_kernels_and_waits_for_a_model_of_many_small_tensors(launch):
    def job(stock):
        model, spending = Classifier(nn.Sequential(*(nn.LayerNorm(12) for _ in range(60)))), Spending()
        gpu.fit(model, shuffled(160), max_steps=9, callbacks=[spending], stock=stock)
        return spending.totals

    guarded, stock = (launch(lambda s=s: job(s)).finished().results[1] for s in (False, True))
    added = (torch.tensor(guarded) - torch.tensor(stock)).diff(dim=0).tolist()
    assert added[4:7] == [[0, 0]] * 3
    kernels, syncs = added[7]
    assert 0 < kernels <= 100 and 0 < syncs <= 8


def test_an_audit_on_a_full_device_is_put_off(launch):
    def job():
        model, audit = Classifier(), Auditor.audit

        def on_a_full_device(auditor, *args):
            with ExitStack() as full:
                if (rank(), model.global_step) == (1, 2):
                    full.enter_context(gpu.out_of_memory())
                return audit(auditor, *args)

        Auditor.audit = on_a_full_device
        with pytest.raises(RuntimeError, match="diverged-weights"):
            gpu.fit(model, callbacks=[At("on_train_batch_end", 1, 3, lambda: model.head.bias.data.add_(1))])
        return gpu.spent.refused > 0

    run = launch(job).finished()
    assert run.results == [False, True] and "last known equal at step 1" in run.finding("diverged-weights")["message"]


@pytest.mark.parametrize("home", ["cpu", gpu.DEVICE])
def test_repairs_give_nccl_no_host_tensor(launch, home):
    class Model(Validating):
        def loss(self, batch):
            return super().loss(batch) * self.scale.to(self.device)

        def configure_optimizers(self):
            self.scale = torch.ones((), device=home, requires_grad=True)
            return torch.optim.SGD([*self.parameters(), self.scale], lr=0.01, foreach=False)

    def job():
        gpu.fit(model := Model(nn.BatchNorm1d(12)), shuffled(), held_out(17), **FIX)
        return model.scale.item()

    run = launch(job).quiet()
    repaired = {finding["rule"] for finding in run.findings() if finding["repaired"]}
    assert repaired >= {"unsynced-gradients", "unsynced-batchnorm", "padded-evaluation"}
    assert run.results[0] == run.results[1] != 1
