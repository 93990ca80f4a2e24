"""Correct jobs with unusual habits get no warning, and end as they do on stock Lightning."""

import copy
import ctypes
import functools
import io
import itertools
import math
import pickle
import resource
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from support.faults import At
from support.jobs import Classifier, Rows, Scheduled, Validating, fit, generator, held_out, shuffled, trained
from support.ranks import rank, world
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ddp_guard as guard
from lightning_ddp_guard.peers.channel import Channel


def as_on_stock(launch, job):
    run = launch(lambda: job(stock=False)).quiet()
    assert run.results == launch(lambda: job(stock=True)).finished().results
    return run


# Watching changes nothing


def test_a_scheduler_class_that_keeps_state_elsewhere(launch):
    class Halving(lr_scheduler.LRScheduler):
        def get_lr(self):
            return [0.1 / next(calls)]

    calls = itertools.count(1)
    as_on_stock(launch, lambda stock: (trained(Scheduled(Halving), stock=stock), next(calls)))


def test_a_wrong_peak_in_the_users_function_is_found_before_the_first_step(launch):
    def job():
        model = Scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 500)))
        fit(model, callbacks=[guard.LRScalingGuard(0.05, 4, "linear")])

    assert launch(job).stopped().finding("unscaled-lr")["step"] <= 1


def test_a_rate_that_is_still_rising_is_never_too_low(launch):
    def job():
        calls, recipe = itertools.count(1), guard.LRScalingGuard(0.05, 16, "linear")
        fit(Scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda _: next(calls) / 100)), callbacks=[recipe])

    assert "not reached its peak" in launch(job).quiet().report["checks"]["unscaled-lr"]["reason"]


@pytest.mark.parametrize("fix", [False, True])
def test_copies_pickles_and_scripts_hold_nothing_of_the_guards(launch, fix):
    class Model(Validating):
        def loss(self, batch):
            if self.training and self.global_step in (0, 3):
                parts = self.body, self.trainer.train_dataloader, self.trainer.optimizers[0], self.trainer.callbacks
                assert b"ddp_guard" not in pickle.dumps(parts) + pickle.dumps(copy.deepcopy(parts))
                torch.jit.save(torch.jit.script(copy.deepcopy(self.body)), io.BytesIO())
            return super().loss(batch)

    launch(lambda: trained(Model(nn.BatchNorm1d(12)), shuffled(256, 16), held_out(), guarded={"fix": fix})).quiet()


def test_callbacks_keep_their_positions(launch):
    def job(stock):
        trainer = fit(Classifier(), callbacks=[pl.callbacks.Timer(), pl.callbacks.LambdaCallback()], stock=stock)
        return [type(callback).__name__ for callback in trainer.callbacks]

    as_on_stock(launch, job)


class Saver:
    def __init__(self, trainer):
        self.trainer = trainer

    def __call__(self, *_):
        torch.save(self.trainer._checkpoint_connector.dump_checkpoint(), f"rank{rank()}.ckpt")

    def once(self, number, frame):
        signal.signal(number, signal.SIG_DFL)
        self()


@pytest.mark.parametrize("make", [Saver, lambda t: functools.partial(Saver(t), 1), lambda t: Saver(t).once])
def test_a_signal_handlers_checkpoint_waits_for_nobody(launch, make):
    class Model(Classifier):
        def on_after_backward(self):
            if self.global_step == 2 + 3 * rank():
                signal.signal(signal.SIGUSR2, make(self.trainer))
                exchange, Channel.exchange = Channel.exchange, None
                signal.raise_signal(signal.SIGUSR2)
                Channel.exchange = exchange

    run = launch(lambda: trained(Model())).quiet()
    assert [torch.load(run.folder / f"rank{r}.ckpt")["global_step"] for r in range(2)] == [2, 5]


class Mapped(Rows):
    def __init__(self):
        super().__init__()
        self.images = torch.from_numpy(np.memmap(f"images{rank()}", np.uint8, "w+", shape=(100_000, 4096)))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return super().__getitem__(index % 96)


@pytest.mark.parametrize("heavy", ["attribute", "dataset"])
def test_memory_stays_near_stock(launch, heavy):
    def job(stock):
        model, data = Validating(), Mapped() if heavy == "dataset" else Rows()
        model.masks = torch.empty(60 << 20 if heavy == "attribute" else 1, dtype=torch.uint8).random_()
        model.masks += rank()
        fit(model, DataLoader(data, 8, shuffle=True), held_out(), limit_train_batches=6, stock=stock)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    assert max(launch(lambda: job(False)).quiet().results) < max(launch(lambda: job(True)).results) + 50


# Waiting


class PollsForAFile(Classifier):
    def on_train_epoch_start(self):
        Path(f"epoch{self.current_epoch}-rank{rank()}").touch()

    def on_train_epoch_end(self):
        while rank() == 0 and self.current_epoch == 0 and not Path("epoch1-rank1").exists():
            time.sleep(0.01)


class SendsAhead(Classifier):
    def on_train_batch_end(self, *_):
        if (rank(), self.global_step) == (1, 4):
            dist.send(torch.ones(1), 0)

    def on_train_batch_start(self, *_):
        if (rank(), self.global_step) == (0, 4):
            dist.recv(torch.empty(1), 1)

    def on_train_start(self):
        self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


@pytest.mark.parametrize("model", [PollsForAFile, SendsAhead])
def test_an_audit_does_not_wait_where_the_job_does_not(launch, model):
    assert as_on_stock(launch, lambda stock: trained(model(), stock=stock)).status("diverged-weights") == "passed"


def test_an_audit_that_was_missed_is_judged_when_its_records_come(launch):
    class Model(PollsForAFile):
        def on_train_epoch_end(self):
            self.log("mine", float(rank() if self.current_epoch == 0 else 0))
            super().on_train_epoch_end()

    assert launch(lambda: trained(Model())).finished().finding("unsynced-metric")["epoch"] == 0


def test_a_long_wait_on_a_patient_group(launch):
    class Model(Classifier):
        def on_train_start(self):
            self.patient = dist.new_group(timeout=timedelta(minutes=5))

        def on_train_epoch_end(self):
            time.sleep(5 * (rank() == 1 and self.current_epoch == 0))

        def on_train_epoch_start(self):
            dist.barrier(self.patient)

    launch(lambda: trained(Model(), guarded={"timeout": timedelta(seconds=3)})).quiet()


def test_a_slow_report_folder_holds_up_no_step(launch):
    def job():
        trained_to_the_end, write = threading.Event(), LocalFileSystem.pipe_file
        LocalFileSystem.pipe_file = lambda *args: trained_to_the_end.wait() and write(*args)
        return trained(Classifier(), callbacks=[At("on_train_end", None, 12, trained_to_the_end.set)])

    assert launch(job).quiet().status("stalled-rank") == "passed"


@pytest.mark.parametrize("culprit", [0, 1])
def test_checks_go_on_after_a_long_call_held_the_interpreter_lock(launch, culprit):
    model = Classifier()
    faults = [
        At("on_train_batch_end", culprit, 2, lambda: ctypes.PyDLL(None).sleep(5)),
        At("on_train_batch_end", 1, 9, lambda: model.head.bias.data.add_(1)),
    ]
    assert launch(lambda: fit(model, callbacks=faults)).stopped().finding("diverged-weights")["subject"] == "head.bias"


# False alarms


def test_a_new_head_before_a_second_fit(launch):
    def job(stock):
        fit(model := Classifier(), stock=stock)
        torch.manual_seed(rank())
        model.head = nn.Linear(12, 7)
        return trained(model, stock=stock)

    as_on_stock(launch, job)


def test_noise_that_only_a_preview_reads(launch):
    class Model(Classifier):
        def on_train_batch_end(self, *_):
            self(self.noise)

    def job(stock):
        (model := Model()).noise = torch.randn(4, 6, generator=generator(rank()))
        return trained(model, stock=stock)

    as_on_stock(launch, job)


def test_keys_that_only_the_sanity_check_logs(launch):
    class Model(Validating):
        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            if self.trainer.sanity_checking:
                self.log("first_look", batch[0].mean())

    as_on_stock(launch, lambda stock: trained(Model(), None, held_out(), num_sanity_val_steps=2, stock=stock))


def test_a_staircase_has_no_length(launch):
    run = as_on_stock(launch, lambda stock: trained(Scheduled(lambda o: lr_scheduler.StepLR(o, 24)), stock=stock))
    assert run.status("schedule-length-mismatch") == "passed"


def test_a_queue_that_is_sharded_and_gathered_to_be_read(launch):
    class Model(Classifier):
        def loss(self, batch):
            keys, negatives = self(batch[0]), guard.gather(self.bank)
            self.bank = torch.cat([self.bank[8:], keys.detach()])
            return super().loss(batch) + (keys @ negatives.T).mean()

    def job(stock):
        (model := Model()).register_buffer("bank", torch.zeros(40, 4))
        return trained(model, stock=stock, guarded={"broadcast_buffers": False})

    as_on_stock(launch, job)


def test_a_loader_of_loaders(launch):
    class OneAfterAnother(DataLoader):
        def __init__(self):
            sets = [Rows(48), Rows(32, first=900)]
            super().__init__(sets[0])
            self.parts = [DataLoader(rows, 8, sampler=DistributedSampler(rows, world(), rank())) for rows in sets]

        def __len__(self):
            return sum(map(len, self.parts))

        def __iter__(self):
            for part in self.parts:
                part.sampler.set_epoch(part.sampler.epoch + 1)
            return itertools.chain(*self.parts)

    as_on_stock(
        launch, lambda stock: trained(Classifier(), OneAfterAnother(), use_distributed_sampler=False, stock=stock)
    )


# Many short epochs


class LogsEachEpoch(Classifier):
    odd_epoch = math.inf

    def on_train_epoch_end(self):
        self.log("usual", 1.0, sync_dist=True)
        if rank() == 1 and self.current_epoch >= self.odd_epoch:
            self.log("extra", 1.0, sync_dist=True)


def test_rounds_do_not_grow_with_the_number_of_short_epochs(launch):
    def job():
        rounds, exchange = [], Channel.exchange
        Channel.exchange = lambda self, name, *rest: rounds.append(name) or exchange(self, name, *rest)
        fit(LogsEachEpoch(), shuffled(16), max_epochs=63)
        return {name.split("/")[1] for name in rounds[1:]}

    assert launch(job).quiet().results == [{str(batches) for batches in (*range(17), 32, 63)}] * 2


def test_a_lone_key_is_still_found_in_an_epoch_without_an_audit(launch):
    (model := LogsEachEpoch()).odd_epoch = 20
    assert launch(lambda: fit(model, shuffled(16), max_epochs=30)).finding("mismatched-log-keys")["epoch"] in (20, 21)
