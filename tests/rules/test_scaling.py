import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from support.jobs import Classifier, Feed, Manual, fit, generator, make_trainer, shuffled, trained
from support.ranks import join_group, rank
from torch import nn
from torch.optim import SGD, Adam
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard


def scheduled(lr, schedule=None, optimizer=SGD, groups=False):
    class Model(Classifier):
        def configure_optimizers(self):
            parts = [{"params": self.body.parameters(), "lr": lr / 10}, {"params": self.head.parameters()}]
            made = optimizer(parts if groups else self.parameters(), lr=lr)
            return ([made], [{"scheduler": schedule(made, self), "interval": "step"}]) if schedule else made

    return Model()


def reference(rule="linear", lr=0.01, **options):
    return [guard.LRScalingGuard(lr, 8, rule, **options)]


def warm_then_cosine(optimizer, model):
    parts = [schedules.LinearLR(optimizer, 0.01, total_iters=4), schedules.CosineAnnealingLR(optimizer, 8)]
    return schedules.SequentialLR(optimizer, parts, [4])


SCHEDULES = {
    "none": None,
    "warm-up and cosine": warm_then_cosine,
    "a warm-up longer than the run": lambda o, _: schedules.LambdaLR(o, lambda step: min(1, (step + 1) / 500)),
    "one cycle": lambda o, _: schedules.OneCycleLR(o, [g["lr"] for g in o.param_groups], total_steps=12),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_unscaled_lr_fires_and_both_fixes_work(launch, name):
    def job(lr, **options):
        return trained(scheduled(lr, SCHEDULES[name], groups=True), callbacks=reference(**options))

    assert "0.02" in launch(lambda: job(0.01)).stopped().finding("unscaled-lr")["fix"]
    right = launch(lambda: job(0.02)).quiet()
    assert right.status("unscaled-lr") == "passed"
    repaired = launch(lambda: job(0.01, fix=True)).quiet()
    assert repaired.finding("unscaled-lr")["repaired"]
    assert repaired.results[0]["weights"] == pytest.approx(right.results[0]["weights"], abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "optimizer", "lr", "advice"),
    [
        ("auto", SGD, 0.03, None),
        ("auto", SGD, 0.01, "0.04"),
        ("auto", Adam, 0.01, "0.02"),
        ("sqrt", SGD, 0.04, "0.02"),
        ("none", SGD, 0.01, None),
        (lambda ratio: ratio**1.5, SGD, 0.04, "0.08"),
    ],
)
def test_the_rules_with_accumulation(launch, rule, optimizer, lr, advice):
    run = launch(
        lambda: trained(scheduled(lr, optimizer=optimizer), callbacks=reference(rule), accumulate_grad_batches=2)
    )
    assert [f["fix"].split()[6].rstrip(",") for f in run.findings("unscaled-lr")] == ([advice] if advice else [])


@pytest.mark.parametrize(("peak", "fires"), [(0.02, False), (0.01, True)])
def test_a_rate_set_by_hand_is_judged_at_its_peak(launch, peak, fires):
    class Model(Classifier):
        def on_train_batch_start(self, *_):
            step = self.global_step
            self.optimizers().param_groups[0]["lr"] = peak * min((step + 1) / 5, 5 / (step + 1))

    run = launch(lambda: trained(Model(lr=1.0), callbacks=reference(fail_on="never")))
    assert run.status("unscaled-lr") == ("fired" if fires else "passed")


def test_several_optimizers(launch):
    class Model(Manual):
        def training_step(self, batch, index):
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return SGD(self.body.parameters(), 0.02), SGD(self.head.parameters(), 0.1)

    launch(lambda: trained(Model(), callbacks=reference(lr=[0.01, 0.05]))).quiet()
    run = launch(lambda: trained(Model(), callbacks=reference(lr=[0.01, 0.1]))).stopped()
    assert [finding["subject"] for finding in run.findings("unscaled-lr")] == ["optimizer 1"]


def test_a_stream_of_whole_batches_is_measured(launch):
    def job():
        batches = DataLoader(list(DataLoader(Feed(), 8)), batch_size=None, shuffle=True)
        return trained(scheduled(0.02), batches, callbacks=reference(), use_distributed_sampler=False)

    assert launch(job).quiet().status("unscaled-lr") == "passed"


def test_a_repaired_rate_is_not_scaled_again_on_resume(launch):
    def job():
        fit(scheduled(0.01), callbacks=reference(fix=True)).save_checkpoint("last.ckpt")
        return trained(scheduled(0.01), ckpt_path="last.ckpt", max_epochs=3, callbacks=reference(fix=True))["rate"]

    assert launch(job).quiet().results == [0.02] * 2


@pytest.mark.parametrize(("batch", "severities"), [(8, ["warning"]), (4, [])])
def test_a_resume_on_more_ranks(launch, batch, severities):
    saved = launch(lambda: fit(Classifier()).save_checkpoint("one.ckpt"), ranks=1).finished().folder / "one.ckpt"
    run = launch(lambda: trained(Classifier(), shuffled(batch=batch), ckpt_path=saved, max_epochs=3))
    assert [finding["severity"] for finding in run.findings("unscaled-lr")] == severities


def test_no_advice_on_the_rate_without_a_reference_or_a_measurement(launch):
    assert launch(lambda: trained(scheduled(0.05, warm_then_cosine))).finished().findings() == []


def test_a_reference_is_checked_on_one_device(launch):
    run = launch(lambda: fit(scheduled(0.05), callbacks=reference(), strategy="auto"), ranks=1).stopped()
    assert run.finding("unscaled-lr")["severity"] == "error"


def linear(steps):
    return lambda optimizer, _: schedules.LambdaLR(optimizer, lambda s: min((s + 1) / 3, max(0, 1 - s / steps)))


@pytest.mark.parametrize(
    ("schedule", "fires"),
    [
        (linear(48), True),
        (linear(12), True),
        (lambda o, _: schedules.OneCycleLR(o, 0.1, total_steps=48), True),
        (lambda o, m: linear(m.trainer.estimated_stepping_batches)(o, m), False),
        (lambda o, _: schedules.LinearLR(o, total_iters=12), False),
        (lambda o, _: schedules.CosineAnnealingWarmRestarts(o, 12), False),
    ],
)
def test_schedule_length_mismatch(launch, schedule, fires):
    run = launch(lambda: trained(scheduled(0.05, schedule), max_epochs=4)).finished()
    assert bool(run.findings("schedule-length-mismatch")) == fires


@pytest.mark.parametrize(("window", "severities"), [(8, ["warning"]), (4, ["info"]), (3, [])])
def test_short_accumulation_window(launch, window, severities):
    run = launch(lambda: trained(Classifier(), accumulate_grad_batches=window))
    assert [finding["severity"] for finding in run.findings("short-accumulation-window")] == severities


@pytest.mark.parametrize("devices", [4, 2])
def test_wrong_world_size(launch, devices):
    def job():
        join_group()
        return trained(Classifier(), devices=devices, plugins=[LightningEnvironment()])

    assert launch(job).status("wrong-world-size") == ("fired" if devices == 4 else "passed")


class Quadratic(Classifier):
    """At a rate of 0 the gradient of a sample is `w - x`: the noise scale is dimensions x variance / |w|²."""

    def __init__(self):
        super().__init__()
        del self.body, self.head
        self.w = nn.Parameter(torch.full((200,), 0.25))
        self.random = generator(rank())

    def training_step(self, batch, index):
        return ((self.w - torch.randn(len(batch[0]), 200, generator=self.random)) ** 2).sum(1).mean() / 2

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0)


@pytest.mark.parametrize(("window", "scaled"), [(1, False), (2, False), (1, True)])
def test_scaling_efficiency_finds_a_known_noise_scale(launch, window, scaled):
    def job():
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=5)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if scaled else []
        trainer = make_trainer({"every_n_steps": 1}, max_epochs=1, accumulate_grad_batches=window, plugins=plugins)
        trainer.fit(Quadratic(), shuffled(33 * 8 * 3 * window))

    run = launch(job, ranks=3).quiet()
    measured, noise = run.report["scaling"], 200 / (200 * 0.25**2)
    gain = (1 + noise / (8 * window)) / (1 + noise / (24 * window))
    assert measured["noise_scale"] == pytest.approx(noise, rel=0.15)
    assert math.isclose(measured["gain"], gain, rel_tol=0.04) and measured["gain_low"] < measured["gain_high"]
    assert f"{3 / measured['gain']:.2f} times its epochs" in run.finding("scaling-efficiency")["fix"]


def test_scaling_efficiency_says_when_it_has_too_few_samples(launch):
    assert "too few samples" in launch(lambda: trained(Classifier())).report["checks"]["scaling-efficiency"]["reason"]
