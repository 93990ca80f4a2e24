"""Sharded models, tensor parallelism and groups: each tensor and batch is compared with its own replicas."""

import time

import pytest
import torch
import torch.distributed as dist
from support.jobs import Classifier, Rows, Validating, held_out, shuffled
from support.loops import (
    epochs_of,
    evaluate,
    loss_of,
    loud,
    net,
    sgd,
    sharded,
    step,
    train,
    unwatched,
    watched,
    wrapped,
)
from support.meshes import fit_on_a_mesh, fsdp, loader_on, mesh_of, split
from support.ranks import rank, source_at
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ddp_guard as guard


class OnTheMesh(Validating):
    def configure_model(self):
        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = {"body.0": ColwiseParallel(), "head": RowwiseParallel()}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)
        for part in (self.body, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def test_watching_a_sharded_loop_changes_no_bit_and_gathers_no_tensor(launch):
    def script():
        DTensor.full_tensor = None
        model = fsdp(mesh=mesh_of(replicate=2, shard=2))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            train(model, sharded(seed=_), optimizer, epochs=1)
            evaluate(model, sharded(Rows(32, first=5000)))  # which leaves the root gathered
        model.reshard()
        return [p.to_local().tolist() for p in model.parameters()]

    run = launch(watched(script), ranks=4).quiet()
    assert run.results == launch(unwatched(script), ranks=4).finished().results
    assert [run.status(rule) for rule in ("diverged-weights", "duplicated-data")] == ["passed"] * 2


def test_a_model_that_is_made_on_no_device_and_filled_after_sharding(launch):
    def script():
        with torch.device("meta"):
            model = net()
        fsdp(model).to_empty(device="cpu")
        for tensor in model.parameters():
            tensor.data.to_local().normal_()
        train(model).to(torch.float64)

    launch(watched(script)).quiet()


def test_one_bit_in_a_shard_names_its_own_replicas(launch):
    def script():
        model = fsdp(mesh=mesh_of(replicate=2, shard=2))
        optimizer = sgd(model)
        for count, batch in enumerate(epochs_of(sharded())):
            step(optimizer, loss_of(model, batch))
            if count == 2 and rank() == 3:
                model[2].weight.data.to_local().view(torch.int32)[0, 0] ^= 1

    found = launch(watched(script), ranks=4).stopped().finding("diverged-weights")
    assert found["subject"] == "2.weight" and set(found["ranks"]) == {"1", "3"}


def test_a_trainer_with_both_kinds_uses_the_data_parallel_size(launch):
    def job():
        reference = guard.LRScalingGuard(reference_lr=0.025, reference_batch_size=8, rule="linear")
        fit_on_a_mesh(OnTheMesh(), shuffled(), held_out(), tensor=2, callbacks=[guard.DDPGuard(fix=True), reference])

    run = launch(job, ranks=4).quiet()
    rules = ("unscaled-lr", "mismatched-batches", "duplicated-data", "unsynced-metric", "untrained-parameters")
    assert {run.status(rule) for rule in rules} == {"passed"}


def test_a_total_that_is_summed_over_peers_too(launch):
    class Model(OnTheMesh):
        def validation_step(self, batch, index):
            self.log("count", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    run = launch(lambda: fit_on_a_mesh(Model(), shuffled(), held_out(), data=1, tensor=2).max_epochs).finished()
    assert run.finding("double-synced-metric")["subject"] == "count"


def test_shards_that_are_averaged_on_a_part_of_the_mesh(launch):
    run = launch(watched(lambda: train(fsdp(mesh=mesh_of(replicate=2, shard=2)["shard"]))), ranks=4).stopped()
    assert "every data-parallel dimension" in run.finding("unsynced-gradients")["fix"]


@pytest.mark.parametrize("on_purpose", [False, True])
def test_a_layer_that_no_sharding_covers(launch, on_purpose):
    def script():
        model = net()
        if on_purpose:
            fully_shard(model, ignored_params=set(model[2].parameters()))
        else:
            fully_shard(model).append(nn.Linear(4, 4))
        train(model)

    assert ("unsynced-gradients" in loud(launch(watched(script)))) != on_purpose


def test_a_repair_that_needs_full_replicas_declines(launch):
    class Model(Classifier):
        def configure_model(self):
            fully_shard(self.body, mesh=self.device_mesh["data_parallel"])

    run = launch(lambda: fit_on_a_mesh(Model(), callbacks=[guard.DDPGuard(fix=True)])).stopped()
    assert not run.finding("unsynced-gradients")["repaired"] and "ranks hold shards" in run.logs[0]


def test_an_optimizer_that_keeps_a_replaced_head_under_ddp(launch):
    def script():
        model = net()
        optimizer = sgd(model)
        model[2] = nn.Linear(8, 4)
        train(wrapped(model), optimizer=optimizer)

    assert launch(watched(script)).stopped().finding("untrained-parameters")["subject"] == "2.weight"


def test_an_optimizer_for_a_part_of_the_model_is_meant(launch):
    def script():
        model = fsdp()
        train(model, optimizer=sgd(model[2]))

    assert launch(watched(script)).quiet().status("untrained-parameters") == "passed"


@pytest.mark.parametrize("way", ["broadcast", "declared as sharded"])
def test_peers_may_load_different_batches_if_the_model_is_told(launch, way):
    def script():
        mesh = mesh_of(tp=2)
        model = split(mesh) if way == "broadcast" else split(mesh, input_layouts=Shard(0))
        optimizer = sgd(model)
        for inputs, labels, _ in epochs_of(sharded()):
            if way == "broadcast":
                dist.broadcast(inputs, 0), dist.broadcast(labels, 0)
            else:
                labels = guard.gather(labels, mesh)
            step(optimizer, loss_of(model, (inputs, labels)))

    launch(watched(script)).quiet()


def test_peers_with_different_labels_are_the_cause_and_not_their_gradients(launch):
    run = launch(watched(lambda: train(split(mesh_of(tp=2))))).stopped()
    assert [found["rule"] for found in run.findings(least="warning") if not found["caused_by"]] == [
        "mismatched-batches"
    ]


def test_peers_that_augment_one_batch_each_in_its_own_way(launch):
    def script():
        mesh = mesh_of(dp=1, tp=2)
        model = split(mesh["tp"])
        optimizer = sgd(model)
        torch.manual_seed(rank())
        for inputs, labels, _ in epochs_of(loader_on(mesh["dp"])):
            step(optimizer, loss_of(model, (inputs + torch.randn_like(inputs), labels)))

    assert "seed" in launch(watched(script)).stopped().finding("mismatched-batches")["fix"]


@pytest.mark.parametrize("broken", [False, True])
def test_ddp_in_two_groups_that_train_models_of_their_own(launch, broken):
    def script():
        group, _ = dist.new_subgroups(2)
        torch.manual_seed(rank() // 2)
        model, data = wrapped(process_group=group), Rows()
        loader = DataLoader(data, 8, sampler=DistributedSampler(data, 2, rank() % 2))
        train(model, loader, sgd(model, lr=0.1 + rank() // 2 / 10 + (broken and rank() == 3) / 100))

    run = launch(watched(script), ranks=4)
    if broken:
        assert set(run.stopped().finding("diverged-optimizer")["ranks"]) == {"2", "3"}
    else:
        assert run.quiet().status("diverged-weights") == "passed"


def test_fsdp1_gets_the_rules_that_read_no_weights(launch):
    def script():
        model, loader = FullyShardedDataParallel(net(), device_id=torch.device("cpu")), sharded()
        optimizer = sgd(model)
        for batch in (batch for _ in range(2) for batch in loader):
            step(optimizer, loss_of(model, batch))

    run = launch(watched(script)).stopped()
    assert loud(run) == {"repeated-epoch-order"} and "FSDP1" in run.report["checks"]["diverged-weights"]["reason"]


def test_a_pipeline_of_sharded_stages_is_left_alone(launch):
    def script():
        mesh = mesh_of(stages=2, dp=2)
        first, peer = rank() < 2, (rank() + 2) % 4
        stage = fully_shard(nn.Linear(6, 4) if first else nn.Linear(4, 4), mesh=mesh["dp"])
        optimizer, passed = sgd(stage), torch.empty(8, 4)
        for inputs, labels, _ in epochs_of(loader_on(mesh["dp"])):
            optimizer.zero_grad()
            if first:
                dist.send((outputs := stage(inputs)).detach(), peer), dist.recv(passed, peer)
                outputs.backward(passed)
            else:
                dist.recv(passed, peer)
                loss_of(stage, (received := passed.clone().requires_grad_(), labels)).backward()
                dist.send(received.grad, peer)
            optimizer.step()

    assert "pipeline" in launch(watched(script), ranks=4).quiet().report["checks"]["diverged-weights"]["reason"]


def test_a_hang_is_followed_across_groups_to_the_rank_that_waits_for_no_one(launch):
    def script():
        mesh = mesh_of(dp=2, tp=2)
        model = fsdp(split(mesh["tp"]), mesh=mesh["dp"])
        optimizer = sgd(model)
        for count, batch in enumerate(epochs_of(loader_on(mesh["dp"], batch=4))):
            if count == 5 and rank() == 3:
                time.sleep(600)
            step(optimizer, loss_of(model, batch))

    found = launch(watched(script, hang_timeout=2, on_hang="abort"), ranks=4).finding("stalled-rank")
    assert found["subject"] == "rank 3" and source_at(found) == "time.sleep(600)"


def test_ranks_that_use_two_groups_in_different_orders(launch):
    def script():
        mesh = mesh_of(dp=2, tp=2)
        model = train(fsdp(split(mesh["tp"]), mesh=mesh["dp"]), loader_on(mesh["dp"]), epochs=1)
        for name in ("dp", "tp") if rank() in (0, 3) else ("tp", "dp"):
            dist.all_reduce(torch.ones(1), group=mesh[name].get_group())
        return model

    run = launch(watched(script, hang_timeout=2), ranks=4)
    assert "rank 1, which waits for rank 0" in run.finding("collective-mismatch")["message"] and all(run.exit_codes)


def test_blocks_take_a_mesh_and_fixes_name_it(launch):
    def script(synced):
        mesh = mesh_of(dp=2, tp=2)
        model = nn.Sequential(nn.BatchNorm1d(6), split(mesh["tp"]))
        model = guard.SyncBatchNorm.convert_sync_batchnorm(model, mesh["dp"]) if synced else model
        train(fully_shard(model, mesh=mesh["dp"]), loader_on(mesh["dp"]))
        own = torch.tensor([float(rank())])
        return guard.gather(own, mesh["dp"]).tolist(), float(guard.global_mean(own[0], 1, mesh["dp"]))

    local = launch(watched(lambda: script(False)), ranks=4).finished()
    assert 'mesh["dp"]' in local.finding("unsynced-batchnorm")["fix"]
    synced = launch(watched(lambda: script(True)), ranks=4).quiet()
    assert [gathered for gathered, _ in synced.results] == [[0, 2], [1, 3]] * 2
