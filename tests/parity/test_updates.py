"""What happens to a gradient between the backward pass and the optimizer."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from parity.kit import Model, classify, fit, matches, only_finding
from support.ranks import source_at

import lightning_ddp_guard as guard


def summed(model, batch):
    return F.cross_entropy(model.net(batch[0]), batch[1], reduction="sum")


class Clipping(Model):
    sums_over_ranks = False

    def configure_gradient_clipping(self, optimizer, *_, **__):
        squares = sum(p.grad.square().sum() for p in self.parameters())
        if self.sums_over_ranks and self.trainer.world_size > 1:
            dist.all_reduce(squares)
        for p in self.parameters():
            p.grad *= (0.01 / squares.sqrt()).clamp(max=1)


class ClippingOverRanks(Clipping):
    sums_over_ranks = True


def test_a_clipping_norm_that_is_summed_over_ranks_differs_until_the_sum_is_dropped():
    finding = only_finding(lambda: fit(ClippingOverRanks()))
    assert finding.rule == "gradient-scale" and "0.707" in finding.message
    assert finding.fix.startswith("drop the all_reduce") and source_at(finding) == "dist.all_reduce(squares)"
    matches(lambda: fit(Clipping()))


def test_clipping_does_not_hide_a_summed_loss():
    finding = only_finding(lambda: fit(Model(summed), gradient_clip_val=1e-3))
    assert finding.rule == "gradient-scale" and "Once clipping" in finding.message and "1/N" in finding.message


def test_a_summed_loss_that_a_hook_makes_up_for_matches():
    class MakingUp(Model):
        def on_before_optimizer_step(self, optimizer):
            for p in self.parameters():
                p.grad *= self.trainer.world_size

    matches(lambda: fit(MakingUp(summed)))


def test_a_hook_that_reads_the_optimizer_gets_rank_zeros_settings_and_state():
    class Adaptive(Model):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01 * self.trainer.world_size)

        def on_before_optimizer_step(self, optimizer):
            for p in self.parameters():
                p.grad += optimizer.param_groups[0]["lr"] * p.detach() + optimizer.state[p].get("exp_avg", 0)

    matches(lambda: fit(Adaptive()))


def test_accumulated_mean_matches_although_it_is_rescaled_only_at_the_step():
    class Accumulating(Model):
        mean = guard.AccumulatedMean()

        def training_step(self, batch, batch_idx):
            mask = batch[0][:, :4] > 0
            return self.mean(self.net(batch[0])[mask].square().sum(), mask.sum())

        def on_before_optimizer_step(self, optimizer):
            self.mean.rescale(optimizer, self.trainer.accumulate_grad_batches)

    matches(lambda: fit(Accumulating(), accumulate_grad_batches=2))


class ByHand(Model):
    def __init__(self, backward):
        super().__init__()
        self.automatic_optimization, self.run_backward = False, backward

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.run_backward(self, classify(self, batch))
        self.optimizers().step()


def plain(model, loss):
    loss.backward()


def unsynced(model, loss):
    with model.optimizers().toggle_model(sync_grad=False):
        model.manual_backward(loss)


def averaged_by_hand(model, loss):
    loss.backward()
    for p in model.parameters():
        p.grad = model.trainer.strategy.reduce(p.grad, reduce_op="mean")


@pytest.mark.parametrize(("backward", "fix"), [(plain, "call self.manual_backward"), (unsynced, "outside no_sync")])
def test_unaveraged_gradients_get_the_fix_for_their_own_cause(backward, fix):
    finding = only_finding(lambda: fit(ByHand(backward)))
    assert finding.rule == "gradient-mismatch" and fix in finding.fix and "backward(" in source_at(finding)
    assert ("manual_backward" in finding.fix) == (backward is plain)


@pytest.mark.parametrize("backward", [Model.manual_backward, averaged_by_hand])
def test_gradients_that_are_averaged_before_the_step_match(backward):
    matches(lambda: fit(ByHand(backward)))


def test_a_communication_hook_that_sums_is_blamed():
    def add_up(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    class Hooked(Model):
        def on_train_start(self):
            if self.trainer.world_size > 1:
                self.trainer.strategy.model.register_comm_hook(None, add_up)

    finding = only_finding(lambda: fit(Hooked(), strategy=DDPStrategy()))
    assert finding.rule == "gradient-scale" and "communication hook" in finding.message
