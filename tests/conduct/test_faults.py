"""Whatever goes wrong around it, the guard leaves the job to end or go on as it would have."""

import ctypes
import errno
import os
import signal
import threading
import time
from datetime import timedelta

import lightning.pytorch as pl
import psutil
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from support.faults import At, forever
from support.jobs import Classifier, Validating, fit, held_out, make_trainer, shuffled, trained
from support.ranks import join_group, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ddp_guard as guard
from lightning_ddp_guard.checks.batchnorm.repair import BatchNormRepair
from lightning_ddp_guard.checks.divergence import averaging
from lightning_ddp_guard.checks.divergence.judges import replicas as replica_judges
from lightning_ddp_guard.checks.divergence.replicas import Replicas
from lightning_ddp_guard.checks.loss.finite import LossValues
from lightning_ddp_guard.checks.metrics.repair import MetricRepair
from lightning_ddp_guard.peers import watchdog
from lightning_ddp_guard.peers.channel import Channel
from lightning_ddp_guard.taps.patches import Patch


def leftovers(trainer, *others):
    loop = trainer.fit_loop.epoch_loop
    owners = [trainer, trainer.strategy, trainer.fit_loop, loop, loop.val_loop, loop._results, trainer.test_loop]
    owners += [trainer._logger_connector, trainer._data_connector, *trainer.callbacks, *others, pl.trainer.call]
    owners += [DataLoader, DistributedSampler, DistributedDataParallel, dist.ProcessGroup, *nn.BatchNorm1d.__mro__]
    attributes = [item for owner in owners for item in vars(owner).items()]
    modules = list(trainer.lightning_module.modules())
    return [
        *(name for name, value in attributes if isinstance(getattr(value, "ddp_guard_patch", value), Patch)),
        *(thread.name for thread in threading.enumerate() if "ddp-guard" in thread.name),
        *(hook for module in modules for hook in module._forward_pre_hooks),
        *(hook for p in modules[0].parameters() for hook in p._post_accumulate_grad_hooks or ()),
        *_global_optimizer_post_hooks,
        *_global_optimizer_pre_hooks,
        *psutil.Process().children(),
    ]


def tidy_fit(**options):
    """Fit, and however that ends, fail if anything of the guard's is left."""
    trainer, model = make_trainer(**options), Validating(nn.BatchNorm1d(12))
    try:
        trainer.fit(model, shuffled(192, 16), held_out())
    finally:
        assert leftovers(trainer) == []
    return model.weights()


def break_method(cls, name, culprit):
    if rank() == culprit:
        setattr(cls, name, lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("owner", "name", "culprit", "rule"),
    [
        (Replicas, "__init__", 1, "diverged-weights"),
        (Replicas, "observe_by_team", 1, "diverged-weights"),
        (replica_judges, "_conclude", 0, "diverged-weights"),
        (LossValues, "_backward_starts", 1, "non-finite-loss"),
    ],
)
def test_a_check_that_crashes_on_one_rank(launch, owner, name, culprit, rule):
    run = launch(lambda: break_method(owner, name, culprit) or tidy_fit(), crashes=True).quiet()
    assert run.status(rule) == "crashed" and run.status("stalled-rank") == "passed"
    assert run.logs[0].count("a check crashed") == 1
    assert run.results == launch(lambda: tidy_fit(stock=True)).results


@pytest.mark.parametrize(
    ("owner", "name"),
    [(averaging, "layouts"), (BatchNormRepair, "_agree"), (BatchNormRepair, "apply"), (MetricRepair, "_settle")],
)
def test_a_repair_that_crashes_on_one_rank_hangs_no_other(launch, owner, name):
    class Model(Validating):
        def loss(self, batch):
            return super().loss(batch) * self.scale

        def configure_optimizers(self):
            self.scale = torch.ones((), requires_grad=True)
            return torch.optim.SGD([*self.parameters(), self.scale], lr=0.01)

    def job():
        break_method(owner, name, culprit=1)
        options = {"fix": True, "fail_on": "never"}
        return fit(Model(nn.BatchNorm1d(12)), None, held_out(), guarded=options).global_step

    run = launch(job, crashes=True).finished()
    assert run.results == [12, 12] and run.logs[0].count("a repair crashed") == 1


@pytest.mark.parametrize("bare", [0, 1])
def test_a_rank_without_the_guard(launch, bare):
    run = launch(lambda: tidy_fit(stock=rank() == bare), ranks=3).finished()
    assert f"the guard is not on rank {bare}" in "".join(run.logs)
    assert {check["status"] for check in run.report["checks"].values()} == {"skipped"}


def test_ranks_with_different_options(launch):
    options = [{"every_n_steps": 3}, {"every_n_steps": 5, "fix": True, "ignore": "diverged-weights"}]
    run = launch(lambda: tidy_fit(guarded=options[rank()])).quiet()
    assert "other options on rank 1" in run.logs[0] and run.status("diverged-weights") == "passed"


def test_ranks_with_different_callbacks(launch):
    run = launch(lambda: tidy_fit(stock=True, callbacks=[(guard.DDPGuard, guard.DivergenceGuard)[rank()]()])).quiet()
    assert run.status("diverged-weights") == "passed" and run.status("duplicated-data") == "skipped"


def signalled(number, culprit, step):
    return [At("on_train_batch_end", culprit, step, lambda: os.kill(os.getpid(), number))]


@pytest.mark.parametrize(("number", "culprit"), [(signal.SIGINT, None), (signal.SIGINT, 1), (signal.SIGTERM, None)])
@pytest.mark.parametrize("step", [3, 4], ids=["between audits", "before an audit"])
def test_signals_end_the_job_as_on_stock_lightning(launch, number, culprit, step):
    def job(stock):
        return tidy_fit(callbacks=signalled(number, culprit, step), stock=stock)

    run = launch(lambda: job(False))
    assert run.errors == launch(lambda: job(True)).errors and all(run.errors) and "AssertionError" not in run.errors
    assert run.findings(least="warning") == []


def test_ctrl_c_reaches_a_rank_that_waits_in_the_guard(launch):
    def interrupt_the_waiter():
        waiter = int(open("pid").read())  # noqa: SIM115
        time.sleep(0.5)
        os.kill(waiter, signal.SIGINT)
        forever()

    def job():
        if rank() == 0:
            with open("pid", "w") as file:
                file.write(str(os.getpid()))
        tidy_fit(callbacks=[At("on_train_batch_end", 1, 4, interrupt_the_waiter)])

    assert launch(job, frozen=[1]).errors[0] == "SystemExit"


def test_a_stall_ends_with_the_process_groups_own_timeout(launch):
    stall = At("on_train_batch_end", 1, 4, forever)
    run = launch(lambda: tidy_fit(callbacks=[stall], guarded={"timeout": timedelta(seconds=4)}), frozen=[1])
    assert run.errors[0] == "RuntimeError" and run.finding("stalled-rank")["subject"] == "rank 1"


def test_a_barrier_that_ranks_meet_in_different_hooks(launch):
    class Model(Classifier):
        def on_train_epoch_end(self):
            if rank() == 1:
                dist.barrier()

        def on_train_epoch_start(self):
            if rank() == 0 and self.current_epoch:
                dist.barrier()

        def on_train_end(self):
            if rank() == 0:
                dist.barrier()

    run = launch(lambda: trained(Model(), guarded={"hang_timeout": 1.5})).quiet()
    assert run.results == launch(lambda: trained(Model(), stock=True)).finished().results


def test_a_rank_that_is_done_has_not_died(launch):
    """Rank 0 exits while rank 1 cannot hear it leave, as when a long call holds its interpreter lock."""

    class Model(Classifier):
        def on_train_end(self):
            if rank() == 1:
                ctypes.PyDLL(None).sleep(3)
                time.sleep(1.5)

    def job():
        watchdog.SECONDS_TO_LET_GO = 1
        return trained(Model())

    run = launch(job).quiet()
    assert "died" not in run.logs[1]


def test_keys_of_an_earlier_attempt_are_harmless(launch):
    def job():
        join_group()
        store = dist.distributed_c10d._get_default_store()
        stale = '{"run": "old", "beat": 7, "gone": true, "notices": [{"rank_lost": true}], "checks_off": "old"}'
        store.set(f"ddp_guard/status/0/{rank()}", stale)
        store.set("ddp_guard/old/batch/1/1/verdict", "null")
        return tidy_fit()

    assert launch(job).quiet().status("stalled-rank") == "passed"


def test_a_full_disk_costs_one_warning(launch):
    def job():
        def no_space(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        LocalFileSystem.pipe_file = no_space
        return tidy_fit()

    run = launch(job).finished()
    assert run.logs[0].count("No space left") == 1 and not list((run.folder / "report").rglob("*.*"))


def test_fit_test_and_fit_again_leave_nothing_behind(launch):
    def job():
        trainer, model, loader = make_trainer({"fix": True}), Validating(nn.BatchNorm1d(12)), held_out(21)
        trainer.fit(model, shuffled(), loader)
        store = dist.distributed_c10d._get_default_store()
        dist.barrier()
        keys = store.num_keys()
        dist.barrier()
        trainer.test(model, loader)
        trainer.fit_loop.max_epochs = 12
        trainer.fit(model, shuffled(), loader)
        dist.barrier()
        grown = store.num_keys() - keys
        dist.barrier()
        return leftovers(trainer, loader), grown

    run = launch(job).quiet()
    assert run.results == [([], 0)] * 2 and run.report["run"]["stages"] == ["fit", "test", "fit"]


def test_a_stopped_job_leaves_nothing_behind_and_can_go_on(launch):
    def job():
        with pytest.raises(guard.DDPGuardError) as caught:
            tidy_fit(callbacks=[guard.SyncBatchNormGuard(require=True)])
        tidy_fit()
        return [finding.rule for finding in caught.value.findings]

    assert launch(job).finished().results == [["unsynced-batchnorm"]] * 2


def test_no_traffic_between_audits(launch):
    def job():
        rounds, exchange = [], Channel.exchange
        Channel.exchange = lambda self, name, *rest: rounds.append(name) or exchange(self, name, *rest)
        fit(Classifier(), shuffled(16 * 45), max_epochs=1, guarded={"every_n_steps": 20})
        return [int(name.split("/")[1]) for name in rounds if name.startswith("batch")], len(rounds)

    for audited, rounds in launch(job).quiet().results:
        assert audited == [1, 2, 4, 8, 16, 20, 40] and rounds <= len(audited) + 7


def test_the_variable_turns_everything_off(launch):
    run = launch(lambda: trained(Classifier(lr=0.1 + rank())), env={"DDP_GUARD": "0"}).finished()
    assert run.report is None and "ddp-guard" not in run.logs[0]


def test_a_named_callback_replaces_its_familys_defaults(launch):
    def job():
        callbacks = [guard.DDPGuard(), guard.DivergenceGuard(fail_on="never")]
        fit(Classifier(lr=0.1 + rank()), callbacks=callbacks)
        return [finding.rule for finding in callbacks[0].findings if finding.severity == "error"]

    run = launch(job).finished()
    assert run.results == [["diverged-optimizer", "diverged-weights"]] * 2 and run.logs[0].count("global batch") == 1


def test_ddp_on_a_group_that_is_given_is_checked(launch):
    class Grouped(pl.strategies.DDPStrategy):
        def setup_environment(self):
            super().setup_environment()
            self._ddp_kwargs["process_group"] = dist.group.WORLD

    run = launch(lambda: trained(Classifier(lr=0.1 + rank()), strategy=Grouped(), callbacks=[guard.DDPGuard()]))
    assert run.stopped().finding("diverged-optimizer")


@pytest.mark.parametrize("interval", [None, 100])
def test_costly_audits_stretch_the_default_interval_on_all_ranks(launch, interval):
    def job():
        audited, observe = [], Replicas.observe_by_team

        def slowly(check, point):
            if point == "batch":
                audited.append(check.progress.count)
                time.sleep(0.25 if rank() == 1 and check.progress.count >= 8 else 0)
            return observe(check, point)

        Replicas.observe_by_team = slowly
        fit(Classifier(), shuffled(2 * 205, 1), max_epochs=1, guarded={"every_n_steps": interval})
        return audited

    run = launch(job).quiet()
    assert run.results[0] == run.results[1] and (200 in run.results[0]) == (interval == 100)
    assert run.report["cost"]["interval_stretched"] == ("stretched" in run.logs[0]) == (interval is None)
