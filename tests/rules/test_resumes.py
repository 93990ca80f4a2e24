"""A resume in the middle of an epoch."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.jobs import FIX, Classifier, EpochFeed, Feed, Rows, generator, shuffled, trained
from support.ranks import rank
from torch.utils.data import DataLoader, WeightedRandomSampler

RULE = "resume-replays-data"


class Paired(Classifier):
    def training_step(self, batch, index):
        self.seen.setdefault(self.current_epoch, []).extend(batch["a"][2].tolist() + batch["b"][2].tolist())
        return self.loss(batch["a"]) + self.loss(batch["b"])


def interrupted(make, step, first=None, model=Classifier, **options):
    """What the unbroken run saw after `step`, and what the resumed one saw."""
    saver = ModelCheckpoint(".", "at{step}", every_n_train_steps=step, save_top_k=-1)
    shared = {"max_epochs": 3, "use_distributed_sampler": options.pop("inject", True)}
    whole = trained(model(), make(), callbacks=[saver], enable_checkpointing=True, **shared | (first or {}))["seen"]
    resumed = trained(model(), make(), ckpt_path=f"atstep={step}.ckpt", **shared | options)["seen"]
    whole, resumed = ([i for ids in seen.values() for i in ids] for seen in (whole, resumed))
    return whole[step * len(whole) // 18 :], resumed


LOADERS = {
    "shuffled": (shuffled, Classifier),
    "with workers": (lambda: shuffled(num_workers=1), Classifier),
    "with persistent workers": (lambda: shuffled(num_workers=1, persistent_workers=True), Classifier),
    "a stream": (lambda: DataLoader(EpochFeed(), 8), Classifier),
    "two of unequal length": (lambda: {"a": shuffled(), "b": DataLoader(Rows(32, 900), 8, shuffle=True)}, Paired),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_repair_goes_on_as_the_unbroken_run_did(launch, name):
    make, model = LOADERS[name]
    run = launch(lambda: interrupted(make, 9, FIX, model, **FIX)).quiet()
    assert run.finding(RULE)["repaired"] and all(whole == resumed for whole, resumed in run.results)


@pytest.mark.parametrize("stock_checkpoint", [False, True])
def test_a_replay_is_a_warning(launch, stock_checkpoint):
    run = launch(lambda: interrupted(shuffled, 2, {"stock": stock_checkpoint})).finished()
    assert [f["rule"] for f in run.findings(least="warning")] == [RULE]
    assert "2 batches come twice" in run.finding(RULE)["consequence"]
    assert all(whole != resumed for whole, resumed in run.results)


def test_a_stream_is_known_by_its_first_batch(launch):
    run = launch(lambda: interrupted(lambda: DataLoader(Feed(), 8), 2)).finished()
    assert run.finding(RULE)["severity"] == "warning"


def test_a_resume_at_the_end_of_an_epoch_is_quiet(launch):
    def job():
        trained(Classifier(), callbacks=[ModelCheckpoint(".", "end")], enable_checkpointing=True)
        trained(Classifier(), ckpt_path="end.ckpt", max_epochs=3)

    assert launch(job).quiet().status(RULE) == "passed"


def test_drawing_with_replacement_is_quiet(launch):
    draws = {}

    def make():
        own = draws.setdefault("generator", generator(rank()))
        return DataLoader(Rows(), 8, sampler=WeightedRandomSampler(torch.ones(96), 48, generator=own))

    assert not launch(lambda: interrupted(make, 2, inject=False)).quiet().findings(RULE)


def test_the_repair_declines_after_a_change_of_seed(launch):
    seeds = iter([1, 2])

    def make():
        pl.seed_everything(next(seeds))
        return shuffled()

    run = launch(lambda: interrupted(make, 2, **FIX)).finished()
    assert "order" in run.report["declined_repairs"][RULE] and not run.finding(RULE)["repaired"]


@pytest.mark.parametrize("option", ["fix", "ignore"])
def test_the_former_id_covers_it(launch, option):
    run = launch(lambda: interrupted(shuffled, 2, guarded={option: "repeated-epoch-order"})).quiet()
    assert [whole == resumed for whole, resumed in run.results] == [option == "fix"] * 2
