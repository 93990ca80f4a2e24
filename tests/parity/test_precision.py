"""16-bit scripts, which are compared in float32 unless asked otherwise."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy
from parity.kit import Model, classify, compare, contrast, fit, matches, only_finding, points, why_inconclusive
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard import assert_parity
from lightning_ddp_guard.cli import main

FLOAT32_TOLERANCE = 3e-5


def switched_off(outcome):
    (note,) = outcome.notes
    assert outcome.tolerance == FLOAT32_TOLERANCE and note.startswith("Compared in float32")
    return set(note.split("off: ")[1].split(". ")[0].split(", "))


def scaled(scale=2.0**16):
    return MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=scale))


class ScalesByHand(Model):
    def __init__(self, loss=classify, device="cpu"):
        super().__init__(loss)
        self.automatic_optimization = False
        self.kind, self.scaler = device, torch.GradScaler(device, init_scale=2.0**24)

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        with torch.autocast(self.kind, torch.float16):
            loss = self.loss(self, batch)
        self.manual_backward(self.scaler.scale(loss))
        self.scaler.step(self.optimizers())
        self.scaler.update()


SCALED = {
    "argument": lambda loss: fit(Model(loss), precision="16-mixed"),
    "plugin": lambda loss: fit(Model(loss), plugins=[scaled(2.0**24)]),
    "by hand": lambda loss: fit(ScalesByHand(loss)),
    "by hand, for CUDA": lambda loss: fit(ScalesByHand(loss, "cuda")),
}


@pytest.mark.parametrize("way", SCALED)
def test_a_loss_scaler_hides_neither_a_match_nor_a_fault(way):
    outcome = matches(lambda: SCALED[way](classify))
    assert outcome.steps == 3 and switched_off(outcome) == {"autocast", "loss scaling"}
    assert only_finding(lambda: SCALED[way](contrast(lambda _, x: x)), steps=1).rule == "batch-coupled-loss"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (lambda: {"precision": 16}, {"autocast", "loss scaling"}),
        (lambda: {"precision": "bf16-mixed"}, {"autocast"}),
        (lambda: {"precision": "16-true"}, {"16-bit tensors"}),
        (lambda: {"precision": "bf16-true"}, {"16-bit tensors"}),
        (lambda: {"plugins": HalfPrecision()}, {"16-bit tensors"}),
        (lambda: {"strategy": DDPStrategy(precision_plugin=HalfPrecision())}, {"16-bit tensors"}),
        (lambda: {"benchmark": True}, {"cudnn.benchmark"}),
    ],
)
def test_the_note_names_what_was_switched_off(options, expected):
    assert switched_off(matches(lambda: fit(Model(), **options()), steps=1)) == expected


def test_float32_and_float64_stay_as_they_are():
    assert matches(lambda: fit(Model(), benchmark=False), steps=1).notes == []
    outcome = matches(lambda: fit(Model(), precision="64-true", benchmark=True), steps=1)
    assert outcome.tolerance == 1e-6 and outcome.notes[0].startswith("Compared in float64")


def test_what_was_made_before_the_check_or_is_set_in_the_step_is_off_too():
    scaler = torch.GradScaler("cpu")

    @torch.autocast("cpu")
    def loss(model, batch):
        torch.backends.cudnn.benchmark = True
        assert not torch.backends.cudnn.benchmark and scaler.get_scale() == 1
        assert model.trainer.precision_plugin.scaler.get_scale() == 1
        return classify(model, batch)

    outcome = matches(lambda: fit(Model(loss), precision="16-mixed"), steps=1)
    assert switched_off(outcome) == {"autocast", "cudnn.benchmark", "loss scaling"}
    assert scaler.is_enabled() and not torch.backends.cudnn.benchmark


def test_16_bit_weights_samples_and_casts_become_float32():
    def loss(model, batch):
        return classify(model, batch) + classify(model, (batch[0].half().to(model.dtype), batch[1]))

    def job():
        loader = DataLoader([(row.to(torch.float16), label) for row, label in points()], 4)
        model = Model(loss, validate=lambda m, b: m.log("loss", loss(m, b), sync_dist=True))
        fit(model.to(torch.float16), loader, loader)

    outcome = matches(job, steps=1)
    assert switched_off(outcome) == {"16-bit tensors"} and outcome.metrics == ["loss"]


def test_a_script_that_cannot_run_in_float32_keeps_its_precision_and_says_so():
    def job(loss):
        return lambda: fit(Model(lambda m, b: loss(m, (b[0].to(torch.bfloat16), b[1]))), precision="bf16-mixed")

    outcome = matches(job(classify), steps=1)
    assert outcome.tolerance == 1.5e-2 and "In float32 the script raised RuntimeError" in outcome.notes[0]
    assert only_finding(job(contrast(lambda _, x: x)), steps=1).rule == "batch-coupled-loss"


def test_a_cast_that_remains_is_not_called_float32():
    def loss(model, batch):
        return F.cross_entropy(model.net(batch[0]), batch[1]) + model.tap(batch[0].to(torch.bfloat16)).mean()

    def job():
        model = Model(loss)
        model.tap = nn.Identity()
        fit(model, precision="bf16-mixed")

    assert "own casts to 16 bits remain" in compare(job, steps=1).notes[0]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_kept_precision_sets_the_tolerance(precision):
    outcome = matches(lambda: fit(Model(), precision=precision), keep_precision=True)
    assert outcome.tolerance == 1.5e-2 and outcome.notes == []


def test_a_fault_still_shows_in_kept_bfloat16():
    job = lambda: fit(Model(contrast(lambda _, x: x)), precision="bf16-mixed")  # noqa: E731
    assert only_finding(job, keep_precision=True).rule == "batch-coupled-loss"


def test_a_kept_loss_scale_that_overflows_on_the_ranks_alone_is_no_fault():
    def job():  # the scaled gradient of a sample is 2**16 on a rank, beyond float16, and half that in one process
        model = Model(lambda m, b: m.net(b[0] / 100).float().mean(), nn.Linear(6, 1, bias=False))
        fit(model, plugins=scaled(2.0**18))

    assert "overflows" in why_inconclusive(job, keep_precision=True)
    matches(job)


def test_the_command_and_the_assertion_can_keep_the_precision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(
        "from parity.kit import *\n"
        "def loss(model, batch):\n"
        "    if not (torch.is_autocast_enabled('cpu') and torch.backends.cudnn.benchmark):\n"
        "        return classify(model, batch) * model.trainer.world_size\n"
        "    return classify(model, batch)\n"
        "fit(Model(loss), precision='bf16-mixed', benchmark=True)"
    )
    assert main(["parity", "--steps", "1", "train.py"]) == 1
    assert main(["parity", "--steps", "1", "--keep-precision", "train.py"]) == 0
    assert_parity("train.py", steps=1, keep_precision=True)


def test_a_plugin_inside_the_strategy_reaches_the_one_process_too():
    class Doubles(Precision):
        def pre_backward(self, tensor, module):
            return super().pre_backward(2 * tensor, module)

    matches(lambda: fit(Model(), strategy=DDPStrategy(precision_plugin=Doubles())), steps=1)
