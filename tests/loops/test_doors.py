"""`watch()` and `DDP_GUARD=1`, on Fabric and on a Trainer, and the ways in which a script ends."""

import os
import sys
import time

import lightning.fabric
import lightning_fabric
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from support.jobs import Classifier, Rows, fit
from support.loops import loss_of, loud, net, sgd, sharded, train, unwatched, watched, weights_of, wrapped
from support.ranks import join_group, rank, world
from torch.utils.data import DataLoader, Sampler

import lightning_ddp_guard as guard
from lightning_ddp_guard.core.rule import RULES


class OwnShare(Sampler):
    def __iter__(self):
        return iter(range(rank(), 400, world()))

    def __len__(self):
        return 400 // world()


def on_fabric(fault=None, namespace=lightning.fabric):
    fabric = namespace.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    fabric.seed_everything(0)
    model = plain = net()
    optimizer = sgd(plain)
    if fault != "never set up":
        model, optimizer = fabric.setup(plain, optimizer)
    loader = DataLoader(Rows(400), 16, **{"sampler": OwnShare()} if fault == "twice" else {"shuffle": True})
    loader = loader if fault == "whole loader" else fabric.setup_dataloaders(loader)
    for _ in range(2):
        for count, batch in enumerate(loader, 1):
            with fabric.no_backward_sync(model, enabled=count % 2 == 1) if fault is None else torch.enable_grad():
                fabric.backward(loss_of(plain if fault == "bypass" else model, batch))
            if count % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return weights_of(model)


@pytest.mark.parametrize("namespace", [lightning.fabric, lightning_fabric])
def test_the_variable_turns_it_on_for_fabric(launch, namespace):
    run = launch(lambda: on_fabric(namespace=namespace), env={"DDP_GUARD": "1"}).quiet()
    assert run.status("repeated-epoch-order") == run.status("unsynced-gradients") == "passed"
    stock = launch(lambda: on_fabric(namespace=namespace)).finished()
    assert stock.report is None and stock.results == run.results


@pytest.mark.parametrize(
    ("fault", "rule", "fix"),
    [
        ("bypass", "unsynced-gradients", "the model that fabric.setup(...) returns"),
        ("never set up", "unsynced-gradients", "fabric.setup(model, optimizer)"),
        ("whole loader", "duplicated-data", "fabric.setup_dataloaders(loader)"),
        ("twice", "dropped-samples", "use_distributed_sampler=False)"),
    ],
)
def test_fixes_speak_fabric(launch, fault, rule, fix):
    run = launch(lambda: on_fabric(fault), env={"DDP_GUARD": "1"})
    assert rule in loud(run) and fix in run.finding(rule)["fix"]


@pytest.mark.parametrize("own_group", [False, True])
def test_a_trainer_gets_its_own_driver_once(launch, own_group):
    def job():
        del os.environ["DDP_GUARD_REPORT_DIR"]
        guard.watch(ignore="stalled-rank")
        if own_group:
            join_group()
        fit(Classifier(), default_root_dir="logs", stock=True)

    run = launch(job).finished()
    assert run.logs[0].count("ddp-guard: ") == 2
    [report] = run.folder.rglob("report.json")
    assert report.parent == run.folder / "logs/ddp_guard"
    assert '"ignored"' in report.read_text() and "needs a Lightning Trainer" not in report.read_text()


def test_rules_that_need_a_trainer_say_so_and_repairs_are_declined(launch):
    run = launch(watched(lambda: train() and None, fix=True)).finished()
    skipped = {
        rule for rule, check in run.report["checks"].items() if check["reason"] == "it needs a Lightning Trainer"
    }
    assert (
        skipped
        == {rule.id for rule in RULES.values() if rule.needs_trainer} - {"resume-mismatch"}
        >= {"unsynced-metric"}
    )
    assert "repairs need a Lightning Trainer" in run.logs[0] and "reference_lr=" in str(run.report["checks"])


def test_the_variable_switches_it_off(launch):
    run = launch(watched(lambda: train(net()) and None), env={"DDP_GUARD": "0"}).finished()
    assert run.report is None and run.logs == ["", ""]


def test_one_rank_is_quiet_and_still_holds_the_rate_against_a_reference(launch):
    assert launch(watched(lambda: train() and None), ranks=1).finished().logs == [""]
    assert loud(launch(watched(train, reference_lr=0.001, reference_batch_size=8), ranks=1)) == {"unscaled-lr"}


def test_a_call_after_the_group_is_made_is_in_time_and_one_after_the_wrap_says_so(launch):
    def script(model):
        guard.watch()
        train(model or wrapped(), DataLoader(Rows(), 8))

    assert loud(launch(unwatched(lambda: script(None)))) == {"duplicated-data"}
    assert "before watch() was called" in launch(unwatched(lambda: script(wrapped()))).finished().logs[0]


def test_a_guard_on_one_rank_alone_lets_the_job_run(launch):
    def job():
        return (watched if rank() == 0 else unwatched)(lambda: train() and None)()

    assert "the guard is not on rank 1" in launch(job).finished().logs[0]


def test_a_guard_that_cannot_start_lets_the_job_run(launch, monkeypatch):
    monkeypatch.delattr("torch.distributed.algorithms.join.Join.__enter__")
    assert "The job goes on" in launch(watched(lambda: train() and None)).finished().logs[0]


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(ValueError, match="reference_batch_size is missing"):
        guard.watch(reference_lr=0.1)
    with pytest.raises(ValueError, match="warning"):
        guard.watch(fail_on="warn")


def raises():
    if rank() == 1:
        raise KeyError("label")
    dist.barrier()


def exits_alone():
    sys.exit(3) if rank() == 1 else time.sleep(60)


def spawned(index, ending):
    os.environ["TEST_RANK"], os.environ["TEST_RANKS"] = str(index), "2"
    join_group()
    train(loader=sharded(seed=rank()))
    ending()


@pytest.mark.parametrize("ending", [list, sys.exit, dist.destroy_process_group, exits_alone, raises])
def test_the_report_is_complete_however_spawned_ranks_end(launch, ending):
    def parent():
        guard.watch()
        mp.start_processes(spawned, (ending,), nprocs=2, start_method="fork")

    run = launch(parent, ranks=1)
    assert loud(run) == {"overlapping-shards"} and run.status("diverged-weights") == "passed"
    assert (run.folder / "report/report.html").exists()
    assert bool(run.errors[0]) == (ending in (exits_alone, raises))
    assert run.report.get("exception", {}).get("type") == ("KeyError" if ending is raises else None)
