"""Logged validation values."""

import time

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from parity.kit import Model, classify, fit, matches, only_finding, points, why_inconclusive
from support.ranks import source_at
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard


def logs(value=classify, **options):
    return lambda model, batch: model.log("score", value(model, batch), **options)


class Counting(Model):
    """Logs its share of a total at the end of the epoch."""

    def __init__(self, reduce_fx):
        super().__init__(validate=lambda model, batch: model.seen.append(float(batch[0].abs().sum())))
        self.seen, self.reduce_fx = [], reduce_fx

    def on_validation_epoch_end(self):
        self.log("total", sum(self.seen), sync_dist=True, reduce_fx=self.reduce_fx)


def test_an_unsynced_value_differs_and_sync_dist_fixes_it():
    finding = only_finding(lambda: fit(Model(validate=logs())))
    assert (finding.rule, finding.subject, list(finding.ranks)) == ("metric-parity", "score", ["0", "1"])
    assert "sync_dist=True" in finding.fix and 'log("score"' in source_at(finding)
    assert matches(lambda: fit(Model(validate=logs(sync_dist=True)))).metrics == ["score"]


def test_an_averaged_total_is_off_by_the_world_size_and_a_sum_fixes_it():
    finding = only_finding(lambda: fit(Counting("mean")))
    assert "1/N" in finding.message and 'reduce_fx="sum"' in finding.fix
    assert matches(lambda: fit(Counting("sum"), validation=DataLoader(points(500), 4))).metrics == ["total"]


def test_a_metric_object_matches_on_each_of_several_loaders():
    class Scoring(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.scores[dataloader_idx].update(self.net(batch[0]), batch[1])
            self.log("f1", self.scores[dataloader_idx])

    def job():
        model = Scoring()
        model.scores = torch.nn.ModuleList(torchmetrics.F1Score("multiclass", num_classes=4) for _ in "ab")
        fit(model, validation=[DataLoader(points(21), 4), DataLoader(points(80), 8)])

    assert matches(job).metrics == ["f1/dataloader_idx_0", "f1/dataloader_idx_1"]


def test_a_value_that_depends_on_the_batch_size_alone_is_only_noted():
    outcome = matches(lambda: fit(Model(validate=logs(lambda _, batch: batch[0].max(), sync_dist=True))))
    assert "batch size" in outcome.notes[0]


def test_ranks_that_each_validate_on_the_whole_set_are_not_counted_twice():
    class Whole(Counting):
        def train_dataloader(self):
            return DataLoader(points()[self.global_rank :: self.trainer.world_size], 4)

        def val_dataloader(self):
            return DataLoader(points(12), 4)

    def job():
        pl.Trainer(use_distributed_sampler=False).fit(Whole("mean"))

    assert matches(job).metrics == ["total"]


def test_a_clock_is_left_out():
    outcome = matches(lambda: fit(Model(validate=logs(lambda *_: time.process_time_ns() % 99_991 * 1.0))))
    assert outcome.metrics == [] and "Not repeatable" in outcome.notes[0]


@pytest.mark.parametrize("ignored", [(), ("sc*",)])
def test_a_random_value_is_inconclusive_unless_ignored(ignored):
    def job():
        fit(Model(validate=logs(lambda _, batch: torch.randn_like(batch[0]).mean(), sync_dist=True)))

    if ignored:
        assert matches(job, ignore_metrics=ignored).metrics == []
    else:
        assert why_inconclusive(job).startswith("score: validation draws random numbers")


def test_validation_batches_that_cannot_be_joined_are_replayed_one_by_one():
    def job():
        ragged = DataLoader([torch.ones(2, width) for width in range(1, 7)], batch_size=None)
        fit(Model(validate=logs(lambda _, batch: batch.sum(), sync_dist=True)), validation=ragged)

    assert matches(job).metrics == ["score"]


def test_a_sync_that_rank_zero_only_cancels_is_not_advised_again():
    finding = only_finding(lambda: fit(Model(validate=logs(sync_dist=True, rank_zero_only=True))))
    assert finding.fix.startswith("drop rank_zero_only") and "sync_dist" not in finding.fix


class Tabled(Model):
    """Scores gathered results against a table in the dataset's order."""

    def __init__(self, by_index):
        super().__init__(validate=lambda model, batch: model.seen.append(torch.stack(batch, 1)))
        self.seen, self.by_index = [], by_index

    def on_validation_epoch_end(self):
        indices, scores = guard.gather(torch.cat(self.seen)).T
        table = torch.arange(100.0).sin()
        paired = table[indices.long()] if self.by_index else table[: len(scores)]
        self.log("error", 1 + (scores - paired).abs().mean(), sync_dist=True)


def scored(count):
    return [(torch.tensor(float(i)), torch.tensor(float(i)).sin()) for i in range(count)]


@pytest.mark.parametrize("samples", [8, 100])
def test_results_that_are_paired_with_a_table_by_position_differ_until_an_index_pairs_them(samples):
    finding = only_finding(lambda: fit(Tabled(False), validation=DataLoader(scored(samples), 4)))
    assert (finding.rule, finding.subject) == ("metric-parity", "error")
    assert "index" in finding.fix and "guard.gather" in source_at(finding)
    matches(lambda: fit(Tabled(True), validation=DataLoader(scored(samples), 4)))


def test_blocks_of_the_dataset_come_back_in_its_order():
    class InBlocks(Tabled):
        def train_dataloader(self):
            return DataLoader(points()[self.global_rank :: self.trainer.world_size], 4)

        def val_dataloader(self):
            size = 24 // self.trainer.world_size
            return DataLoader(scored(24)[self.global_rank * size :][:size], 4)

    assert matches(lambda: pl.Trainer(use_distributed_sampler=False).fit(InBlocks(False))).metrics == ["error"]


def test_an_order_that_cannot_be_told_proves_nothing():
    class Augmented(list):
        def __getitem__(self, index):
            return tuple(value + torch.rand(()) / 100 for value in super().__getitem__(index))

    reason = why_inconclusive(lambda: fit(Tabled(False), validation=DataLoader(Augmented(scored(24)), 4)))
    assert "order of the validation samples" in reason
