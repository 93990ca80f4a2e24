"""Repairs survive a job's habits, or decline and say why."""

import pytest
import torch
import torch.distributed as dist
from support.jobs import FIX, Classifier, Rows, Validating, fit, generator, held_out, shuffled, trained
from support.ranks import rank, world
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

PREVIEW = torch.randn(5, 6, generator=generator(1))


class Normalised(Classifier):
    """Notes its running mean after each step. The ranks' are equal only if the layer was synchronised."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(12))
        self.layer, self.means = [self.body[1]], []

    def on_train_batch_end(self, *_):
        self.means.append(self.layer[0].running_mean.tolist())


class PreviewsInAHook(Normalised):
    def on_train_batch_start(self, *_):
        if rank() == 0:
            self(PREVIEW)


class PreviewsInTheStep(Normalised):
    def training_step(self, batch, index):
        loss = self.loss(batch)
        if rank() == 0 and self.global_step in (1, 21):
            with torch.no_grad():
                self(PREVIEW)
        return loss


class PenalisesGradients(Normalised):
    def loss(self, batch):
        (slope,) = torch.autograd.grad(self(batch[0].requires_grad_()).square().sum(), batch[0], create_graph=True)
        return super().loss(batch) + 1e-3 * slope.square().mean()


class KeepsAnAverage(Normalised):
    def on_train_epoch_end(self):
        assert [type(layer) for layer in self.body] == [nn.Linear, nn.BatchNorm1d, nn.Tanh]
        if rank() == 0:
            AveragedModel(self.body)(PREVIEW)
            torch.jit.script(self.body)


class Compiled(Normalised):
    def configure_model(self):
        self.body = torch.compile(self.body, backend="eager")


@pytest.mark.parametrize(
    ("kind", "batch"),
    [(PreviewsInAHook, 2), (PreviewsInTheStep, 32), (PenalisesGradients, 32), (KeepsAnAverage, 2), (Compiled, 4)],
)
def test_batchnorm_is_repaired_despite(launch, kind, batch):
    def job():
        fit(model := kind(), shuffled(24 * batch, batch), **FIX)
        return model.means[-1]

    run = launch(job).quiet()
    assert run.results[0] == run.results[1] and run.finding("unsynced-batchnorm")["repaired"]


def test_a_full_graph_keeps_its_own_statistics_and_the_report_says_so(launch):
    def job():
        model = Normalised()
        model.body = torch.compile(model.body, backend="eager", fullgraph=True)
        fit(model, **FIX)

    run = launch(job).finished()
    assert "full graph" in run.report["declined_repairs"]["unsynced-batchnorm"]
    assert not run.finding("unsynced-batchnorm")["repaired"]


@pytest.mark.parametrize("rule", ["unsynced-gradients", "diverged-weights"])
def test_the_gradient_repair_leaves_ignored_tensors_alone(launch, rule):
    class Model(Classifier):
        def loss(self, batch):
            return super().loss((batch[0] * self.shared + self.mine, batch[1]))

        def configure_optimizers(self):
            self.shared, self.mine = torch.ones(6, requires_grad=True), torch.zeros(6, requires_grad=True)
            return torch.optim.SGD([*self.parameters(), self.shared, self.mine], lr=0.1)

    def job():
        fit(model := Model(), guarded={"fix": True, "ignore": f"{rule}:mine", "fail_on": "never"})
        return model.shared.tolist(), model.mine.tolist()

    (shared, mine), (their_shared, theirs) = launch(job).finished().results
    assert shared == their_shared and mine != theirs


def test_the_epoch_repair_leaves_a_curriculum_alone(launch):
    class Staged(Rows):
        level = 0

        def set_epoch(self, level):
            self.level = level

    class Model(Classifier):
        def on_train_epoch_end(self):
            levels.append(rows.level)
            rows.set_epoch(self.current_epoch // 2)

    rows, levels = Staged(), []
    run = launch(lambda: fit(Model(), DataLoader(rows, 8, shuffle=True), max_epochs=4, **FIX) and levels).quiet()
    assert run.results == [[0, 0, 0, 1]] * 2


class Joiner:
    def __call__(self, values):
        dist.all_gather([torch.empty_like(values) for _ in range(world())], values)


@pytest.mark.parametrize("hidden", [False, True], ids=["in its code", "only when it runs"])
def test_exact_evaluation_declines_where_the_job_gathers(launch, hidden):
    class Model(Validating):
        join = Joiner()

        def validation_step(self, batch, index):
            (eval("self.join") if hidden else Model.join)(self(batch[0]))

    run = launch(lambda: trained(Model(), None, held_out(33), **FIX)).finished()
    assert "collectives of its own" in run.report["declined_repairs"]["padded-evaluation"]
    assert not run.finding("padded-evaluation")["repaired"]
