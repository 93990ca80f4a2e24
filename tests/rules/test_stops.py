"""A rank that stops alone, and a gradient that DDP waits for."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from support.jobs import Classifier, Manual, Validating, fit, held_out, trained
from support.ranks import rank, source_at
from torch import nn

import lightning_ddp_guard as guard


def stopping(hook, ranks, step):
    def stop(model, *_):
        if rank() in ranks and model.global_step == step:
            model.trainer.should_stop = True

    return type("Model", (Validating,), {hook: stop})()


@pytest.mark.parametrize(
    ("hook", "culprit", "step"),
    [("on_train_batch_end", 1, 3), ("on_train_epoch_end", 0, 6), ("on_validation_epoch_end", 1, 6)],
)
def test_a_stop_on_one_rank(launch, hook, culprit, step):
    run = launch(lambda: fit(stopping(hook, [culprit], step), None, held_out())).stopped()
    (finding,) = run.findings(least="warning")
    assert finding["rule"] == "rank-local-stop" and f"on rank {culprit} alone" in finding["message"]
    assert source_at(finding) == "model.trainer.should_stop = True"


def test_stops_that_part_no_ranks_are_quiet(launch):
    together = launch(lambda: trained(stopping("on_train_batch_end", [0, 1], 3), None, held_out()))
    assert together.quiet().status("rank-local-stop") == "passed"
    launch(lambda: trained(stopping("on_train_epoch_end", [1], 12))).quiet()  # the fit is over anyway
    launch(lambda: trained(stopping("on_train_batch_end", [1], 3), min_epochs=2)).quiet()
    early = EarlyStopping("val_loss", mode="max", patience=1)
    launch(lambda: trained(Validating(), None, held_out(), callbacks=[early], max_epochs=9)).quiet()


def test_the_former_id_covers_a_lone_stop(launch):
    guarded = {"ignore": "uneven-batches", "hang_timeout": 1.5}
    assert not launch(lambda: fit(stopping("on_train_batch_end", [1], 3), guarded=guarded)).findings("rank-local-stop")


class Routed(Classifier):
    def __init__(self, skips):
        super().__init__()
        self.expert = nn.Linear(6, 6)
        self.skips = skips

    def forward(self, features):
        return super().forward(features if self.skips(self.global_step) else self.expert(features))


@pytest.mark.parametrize(
    ("skips", "where"),
    [(lambda step: (rank(), step) == (2, 2), "On rank 2"), (lambda step: True, "On ranks 0-2")],
    ids=["on one rank between audits", "on all"],
)
def test_unused_parameters(launch, skips, where):
    run = launch(lambda: fit(Routed(skips), stock=True, callbacks=[guard.HangGuard()]), ranks=3)
    (finding,) = run.findings(least="warning")
    assert (finding["rule"], finding["subject"]) == ("unused-parameters", "expert.weight")
    assert finding["message"].startswith(where) and source_at(finding) == "self.expert = nn.Linear(6, 6)"


def test_a_static_graph_that_changes_is_told_to_drop_it(launch):
    run = launch(lambda: fit(Routed(lambda step: (rank(), step) == (1, 2)), guarded={"static_graph": True}))
    assert "drop static_graph=True" in run.finding("unused-parameters")["fix"]


@pytest.mark.parametrize("argument", ["find_unused_parameters", "static_graph"])
def test_parameters_that_ddp_deals_with_are_quiet(launch, argument):
    run = launch(lambda: trained(Routed(lambda step: True), guarded={argument: True})).quiet()
    assert run.status("unused-parameters") == "passed"


def test_an_optimizer_for_each_part_is_quiet(launch):
    class Model(Manual):
        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.head)]

    launch(lambda: trained(Model(), guarded={"find_unused_parameters": True})).quiet()
