"""`check` and `parity` on scripts that shard their model for GPUs."""

import os

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity.kit import points
from preflight.scripts import OPTIONS, checked, classify, loud, start, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.preflight import verdict
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun
from lightning_ddp_guard.preflight.launch.laptop import shapes
from lightning_ddp_guard.preflight.launch.options import UserScript

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(points(1)[0][0].numel(), 8), nn.Tanh(), nn.Linear(8, 4))


def loader_for(mesh):
    data = points(64)
    return DataLoader(data, 4, sampler=DistributedSampler(data, mesh.size(), mesh.get_local_rank()))


def parity(job):
    return verdict.check(UserScript(job), OPTIONS, lambda _: None)


def sharded_mlp(layers=(0, 2), **settings):
    start()
    model = mlp().cuda()
    for layer in layers:
        fully_shard(model[layer], **settings)
    return model


def test_a_plain_fsdp2_loop_is_clean():
    def job():
        policies = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "offload_policy": CPUOffloadPolicy()}
        train(model=fully_shard(sharded_mlp(**policies), **policies))

    answers = checked(job)
    assert (answers.exit_code(), answers.parity.verdict) == (0, "match"), answers.texts()


def test_a_layer_left_out_is_one_story():
    answers = checked(lambda: train(model=sharded_mlp(layers=[0])))
    ((cause, effects),) = [story for story in answers.report().stories() if story[0].at_least("warning")]
    assert (cause.rule, cause.subject, answers.exit_code()) == ("unsynced-gradients", "2.weight", 1)
    assert "fully_shard" in next(f for f in effects if f.rule == "gradient-mismatch").fix


def test_a_loss_divided_by_the_world_size():
    outcome = parity(lambda: train(lambda *a: classify(*a) / dist.get_world_size(), sharded_mlp()))
    assert loud(outcome.findings) == {"gradient-scale"} and outcome.findings[0].fix.startswith("fully_shard already")


def test_a_fixed_mesh_gets_the_ranks_that_it_needs_and_is_judged_at_its_size():
    def job():
        mesh = init_device_mesh("cuda", (8, 2), mesh_dim_names=("dp", "tp"))
        model = fully_shard(parallelize_module(mlp().cuda(), mesh["tp"], PLAN), mesh=mesh["dp"])
        train(model=model, loader=loader_for(mesh["dp"]))

    answers = checked(job, reference=Reference.parse(0.1, 8, "linear"))
    assert (answers.ranks, answers.world_size, answers.parity.verdict) == (4, 16, "match"), answers.texts()
    (finding,) = [finding for finding in answers.report().findings if finding.at_least("warning")]
    assert finding.rule == "unscaled-lr" and "32" in finding.message


@pytest.mark.parametrize(("by_global_rank", "found"), [(False, set()), (True, {"mismatched-batches"})])
def test_tensor_parallel_peers_and_their_batches(tmp_path, by_global_rank, found):
    (script := tmp_path / "train.py").write_text(f"""
from preflight.test_meshes import *
world, tp_size = int(os.environ["WORLD_SIZE"]), 2
assert world % tp_size == 0
mesh = init_device_mesh("cuda", (world // tp_size, tp_size), mesh_dim_names=("dp", "tp"))
train(model=parallelize_module(mlp(), mesh["tp"], PLAN), loader=None if {by_global_rank} else loader_for(mesh["dp"]))
""")
    outcome = parity(str(script))
    assert (loud(outcome.findings), outcome.reasons) == (found, [])


def test_a_trainer_on_a_mesh_gets_all_three_answers():
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return classify(self.net, *batch)

        def validation_step(self, batch):
            self.log("val", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def job():
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=8, tensor_parallel_size=1)
        trainer = pl.Trainer(accelerator="gpu", devices=8, strategy=strategy, max_epochs=90)
        trainer.fit(Model(), DataLoader(points(64), 4, shuffle=True), DataLoader(points(16), 4))

    answers = checked(job)
    assert (answers.exit_code(), answers.world_size, answers.parity.metrics) == (0, 8, ["val"]), answers.texts()
    assert answers.resume.line == "continues as the unbroken run does"


def test_fsdp1_is_compared_unsharded():
    def job():
        start()
        train(model=FullyShardedDataParallel(mlp(), device_id=int(os.environ["LOCAL_RANK"])))

    answers = checked(job)
    assert (answers.exit_code(), answers.parity.verdict) == (0, "match"), answers.texts()
    assert "FSDP1" in answers.report().checks["diverged-weights"]["reason"] and "FSDP1" in answers.parity.notes[0]


def test_a_mesh_too_large_to_start_unasked():
    with pytest.raises(CouldNotRun, match="4 x 4 x 8, which needs 32 ranks: pass --ranks 32"):
        parity(lambda: init_device_mesh("cuda", (4, 4, 8)))


@pytest.mark.parametrize(
    ("asked", "ranks", "fitted"),
    [((8,), 2, (2,)), ((1, 8), 2, (1, 2)), ((16, 2), 4, (2, 2)), ((4, 8), 8, (1, 8)), ((0, 2), 1, (1, 1))],
)
def test_only_the_outermost_dimension_shrinks(asked, ranks, fitted):
    assert shapes.fit(asked, ranks) == fitted
