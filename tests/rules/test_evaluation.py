"""What an evaluation or a prediction is given, and what it draws."""

import pytest
import torch
import torch.distributed as dist
from support.jobs import Classifier, Feed, Rows, Validating, evaluating, held_out, make_trainer, trained
from support.ranks import rank, world
from torch.utils.data import DataLoader, DistributedSampler


def sampler_drops():
    return DataLoader(Rows(33), 8, sampler=DistributedSampler(Rows(33), world(), rank(), False, drop_last=True))


@pytest.mark.parametrize(
    ("make", "limit", "message"),
    [
        (lambda: held_out(36, drop_last=True), None, "4 of the 36"),
        (sampler_drops, None, "1 of the 33"),
        (lambda: held_out(32, drop_last=True), None, None),
        (lambda: held_out(36, drop_last=True), 1, None),
    ],
    ids=["the loader", "the sampler", "nothing left over", "a batch limit"],
)
def test_drop_last_in_validation(launch, make, limit, message):
    run = launch(lambda: trained(Validating(), None, make(), limit_val_batches=limit, max_epochs=1)).finished()
    assert [message in f["message"] for f in run.findings("dropped-samples")] == [True] * bool(message)


@pytest.mark.parametrize(("reduction", "severity"), [("mean", "info"), ("sum", "warning")])
def test_a_stream_that_every_rank_evaluates(launch, reduction, severity):
    model = evaluating(lambda model, batch: model.log("n", 8.0, sync_dist=True, reduce_fx=reduction, batch_size=8))
    run = launch(lambda: make_trainer().test(model, DataLoader(Feed(by_rank=False), 8))).finished()
    assert run.finding("duplicated-data")["severity"] == severity


class Predicting(Classifier):
    def predict_step(self, batch, index):
        return self(batch[0])


def test_predict_returns_one_ranks_part(launch):
    class Gathering(Predicting):
        def on_predict_epoch_end(self):
            dist.all_gather_object([None] * world(), self.trainer.predict_loop.predictions)

    def notes(model, **options):
        run = launch(lambda: make_trainer().predict(model, held_out(), **options)).quiet()
        return [finding["subject"] for finding in run.findings("ungathered-objects")]

    assert notes(Predicting()) == ["predict"]
    assert notes(Gathering()) == notes(Predicting(), return_predictions=False) == []


def test_the_same_prompts_with_draws_of_each_ranks_own_are_quiet(launch):
    class Model(Classifier):
        def predict_step(self, batch, index):
            return self(batch[0] + torch.randn(8, 6))

    def job():
        model = Model()
        torch.manual_seed(rank())
        make_trainer().predict(model, DataLoader(Feed(by_rank=False), 8))

    launch(job).quiet()


@pytest.mark.parametrize("own_seed", [False, True])
def test_samples_that_are_drawn_in_a_hook(launch, own_seed):
    class Model(Validating):
        def on_test_epoch_end(self):
            torch.manual_seed(rank() * own_seed)
            self.log("spread", self.all_gather(self(torch.randn(16, 6))).std())

    run = launch(lambda: make_trainer().test(Model(), held_out())).finished()
    assert [f["rule"] for f in run.findings(least="warning")] == ([] if own_seed else ["shared-randomness"])


def test_shared_noise_on_different_samples_is_a_note(launch):
    model = evaluating(lambda model, batch: model(batch[0] + torch.randn(8, 6)))
    run = launch(lambda: (torch.manual_seed(0), make_trainer().test(model, held_out()))[1]).quiet()
    assert run.finding("shared-randomness")["severity"] == "info"
