"""Jobs whose ranks, parameters or store are not those of plain DDP."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy
from support.faults import At
from support.jobs import Classifier, Validating, fit, held_out, make_trainer, shuffled, trained
from support.ranks import rank
from torch import nn
from torch.distributed.fsdp import fully_shard

import lightning_ddp_guard as guard


class ReplacesParameters(pl.plugins.Precision):
    def convert_module(self, module):
        module.head.weight = nn.Parameter(module.head.weight.detach().clone())
        return module


def test_a_precision_plugin_that_replaces_parameters(launch):
    run = launch(lambda: trained(Classifier(), plugins=[ReplacesParameters()], guarded={"fix": True})).quiet()
    assert run.status("unsynced-gradients") == "passed"


def test_every_repair_on_a_sharded_model_with_uneven_evaluation(launch):
    class Model(Validating):
        def configure_model(self):
            for part in (self.body, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def job(*callbacks):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        trainer = fit(model := Model(), shuffled(), held_out(17), strategy=strategy, callbacks=list(callbacks))
        return [part.to_local().tolist() for part in model.state_dict().values()], trainer.global_step

    run = launch(lambda: job(guard.DDPGuard(fix=True))).finished()
    assert run.results == launch(job).finished().results
    assert "each forward may be a collective" in run.report["declined_repairs"]["padded-evaluation"]


def test_xla_ranks_are_not_taken_for_a_job_that_is_too_small(launch):
    class OnXla(SingleDeviceStrategy):
        distributed_sampler_kwargs = {"num_replicas": 8, "rank": 0}  # noqa: RUF012

    def job():
        pl.strategies.XLAStrategy = OnXla
        fit(Classifier(), strategy=OnXla(), callbacks=[guard.DDPGuard()])

    assert "XLA" in launch(job, ranks=1).quiet().report["checks"]["wrong-world-size"]["reason"]


def test_mpi_gets_a_true_reason(launch):
    def job():
        dist.get_backend = lambda *_: "mpi"
        return trained(Classifier())

    reasons = {check["reason"] for check in launch(job).quiet().report["checks"].values()}
    assert reasons == {"the MPI backend has no store over which the ranks could compare"}


@pytest.mark.parametrize(
    ("variables", "fires"),
    [
        ({"WORLD_SIZE": "4", "RANK": "0"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0"}, True),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "bash"}, False),
    ],
)
def test_copies_that_a_launcher_started_and_that_train_alone(launch, variables, fires):
    def job():
        make_trainer(strategy="auto", callbacks=[guard.DDPGuard()]).fit(Classifier(), shuffled())

    assert bool(launch(job, ranks=1, env=variables).finished().findings("wrong-world-size")) == fires


def test_rounding_is_no_finding_except_in_weights(launch):
    class Model(Classifier):
        def on_train_batch_end(self, *_):
            self.centre.fill_(self.global_step / 3)
            self.centre.view(torch.int32).add_(2 * rank())

    def job(*callbacks):
        (model := Model()).register_buffer("centre", torch.zeros(4))
        return trained(model, callbacks=[make(model) for make in callbacks])

    def flip(model):
        return At("on_train_batch_end", 1, 4, lambda: model.head.bias.data.view(torch.int32).add_(1))

    launch(job).quiet()
    assert launch(lambda: job(flip)).stopped().finding("diverged-weights")["subject"] == "head.bias"
