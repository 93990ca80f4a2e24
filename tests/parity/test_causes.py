"""Each gradient rule: a fault that fires it, the fix that it names, and a near miss."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from parity.kit import (
    Model,
    classify,
    compare,
    contrast,
    fit,
    matches,
    network,
    only_finding,
    pad,
    points,
    sentences,
)
from support.ranks import source_at
from torch import nn
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard


def summed(model, batch):
    return F.cross_entropy(model.net(batch[0]), batch[1], reduction="sum")


@pytest.mark.parametrize(
    ("loss", "ranks", "factor"),
    [
        (summed, 3, "times 0.333 (1/N,"),
        (lambda m, b: classify(m, b) * m.trainer.world_size, 2, "times 2 (N,"),
    ],
)
def test_a_constant_factor_is_named(loss, ranks, factor):
    finding = only_finding(lambda: fit(Model(loss)), ranks=ranks)
    assert (finding.rule, finding.subject, finding.stage) == ("gradient-scale", "loss", "parity")
    assert factor in finding.message
    assert ('reduction="sum"' if loss is summed else "def training_step") in source_at(finding)


def test_a_mean_fixes_the_factor():
    outcome = matches(lambda: fit(Model(), accumulate_grad_batches=2, gradient_clip_val=0.1))
    assert outcome.steps == 3 and outcome.gradient_error < 1e-5


def test_a_sum_over_the_configured_batch_size_is_a_mean():
    def job():
        model = Model(lambda m, b: summed(m, b) / m.batch_size)
        model.batch_size = 4
        fit(model)

    matches(job)


def test_a_gather_that_keeps_only_its_own_gradient_is_blamed_for_the_factor():
    def gather(model, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]  # needs a process group
        dist.all_gather(parts, x.detach())
        parts[dist.get_rank()] = x
        return torch.cat(parts)

    finding = only_finding(lambda: fit(Model(contrast(gather))))
    assert finding.rule == "gradient-scale" and "gather drops" in finding.fix
    assert source_at(finding).startswith("dist.all_gather(")


class Standardise(nn.Module):
    def __init__(self, over):
        super().__init__()
        self.over, self.after = over, nn.Linear(12, 12)

    def forward(self, x):
        return self.after(x / self.over(x).std(0))


def test_the_first_coupled_module_is_named_and_gathering_fixes_it():
    finding = only_finding(lambda: fit(Model(net=network(nn.LayerNorm(12), Standardise(lambda x: x)))))
    assert (finding.rule, finding.subject) == ("batch-coupled-layer", "net.2")
    matches(lambda: fit(Model(net=network(nn.LayerNorm(12), Standardise(guard.gather)))))


class LooksBack(nn.Module):
    """Leaves the first sample as it is."""

    def forward(self, x):
        return x + (x.cumsum(0) - x) / 2


def test_a_layer_that_couples_all_but_the_first_sample_is_named():
    finding = only_finding(lambda: fit(Model(net=network(LooksBack()))))
    assert (finding.rule, finding.subject, source_at(finding)) == (
        "batch-coupled-layer",
        "net.1",
        "def forward(self, x):",
    )


def test_coupling_is_followed_through_padded_sequences():
    def loss(model, batch):
        return model.net(batch["tokens"])[:, 0].square().mean()

    net = nn.Sequential(nn.Embedding(20, 8), LooksBack(), nn.Linear(8, 4))
    finding = only_finding(lambda: fit(Model(loss, net), DataLoader(sentences(), 3, collate_fn=pad)))
    assert (finding.rule, finding.subject) == ("batch-coupled-layer", "net.1")


def test_views_that_are_stacked_into_one_batch_are_not_a_coupled_layer():
    def loss(model, batch):
        left, right = model.net(torch.cat([batch[0], batch[0].flip(1)])).chunk(2)
        return F.cross_entropy(left @ right.T, torch.arange(len(left)))

    assert only_finding(lambda: fit(Model(loss))).rule == "batch-coupled-loss"


def test_batchnorm_on_large_batches_is_commonly_accepted_and_can_be():
    def job():
        fit(Model(net=network(nn.BatchNorm1d(12))), DataLoader(points(), 16))

    outcome = compare(job)
    (finding,) = outcome.findings
    assert (finding.rule, finding.subject, finding.severity) == ("batch-coupled-layer", "net.1", "warning")
    assert "commonly accepted" in finding.message and "gradients agree" in outcome.notes[0]
    matches(job, accept_batchnorm=True)


def test_a_second_cause_is_found_behind_batchnorm():
    outcome = compare(lambda: fit(Model(contrast(lambda _, x: x), network(nn.BatchNorm1d(12)))))
    found = [(finding.rule, finding.severity) for finding in outcome.findings]
    assert found == [("batch-coupled-layer", "error"), ("batch-coupled-loss", "error")]


@pytest.mark.parametrize(("layer", "flag"), [(nn.BatchNorm1d, True), (nn.SyncBatchNorm, False)])
def test_synchronised_batchnorm_matches_although_the_bias_before_it_has_no_gradient(layer, flag):
    matches(lambda: fit(Model(net=network(layer(12))), sync_batchnorm=flag))


def test_a_forward_that_the_conversion_drops_is_a_mismatch():
    class NormAndActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    finding = only_finding(lambda: fit(Model(net=network(NormAndActivation(12))), sync_batchnorm=True))
    assert finding.subject == "net.1" and "dropped its forward" in finding.message


def test_local_negatives_are_a_coupled_loss_and_gathering_fixes_them():
    finding = only_finding(lambda: fit(Model(contrast(lambda _, x: x))))
    assert finding.rule == "batch-coupled-loss" and "gather(features)" in finding.fix
    assert "global_mean" not in finding.fix and "cross_entropy" in source_at(finding)
    matches(lambda: fit(Model(contrast(lambda _, x: guard.gather(x)))))


def test_gloos_fault_with_strided_gradients_is_not_the_scripts():
    matches(lambda: fit(Model(contrast(lambda m, x: m.all_gather(x, sync_grads=True).reshape(-1, 4)))))


def test_a_script_may_count_on_the_rank_dimension_of_all_gather():
    def loss(model, batch):
        class_counts = model.all_gather(F.one_hot(batch[1], 4).sum(0).float()).sum(0).expand(4)
        losses = F.cross_entropy(model.net(batch[0]), batch[1], reduction="none")
        return (losses / class_counts[batch[1]]).mean()

    matches(lambda: fit(Model(loss)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.criterion = nn.Embedding(20, 8), nn.Linear(8, 20), nn.CrossEntropyLoss()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3)

    def forward(self, tokens):
        hidden = self.layer(self.embed(tokens.T), src_key_padding_mask=tokens == 0)
        return self.head(hidden.transpose(0, 1)[tokens != 0]), tokens[tokens != 0]


def test_a_mean_over_a_ranks_tokens_is_a_coupled_loss_and_global_mean_fixes_it():
    def job(loss):
        return lambda: fit(Model(loss, Transformer()), DataLoader(sentences(), 4, collate_fn=pad))

    def weighted(model, batch):
        logits, targets = model.net(batch["tokens"])
        return guard.global_mean(F.cross_entropy(logits, targets, reduction="sum"), len(targets))

    finding = only_finding(job(lambda model, batch: model.net.criterion(*model.net(batch["tokens"]))))
    assert (finding.rule, finding.subject) == ("batch-coupled-loss", "net.criterion")
    assert "global_mean" in finding.fix and "gather" not in finding.fix
    matches(job(weighted))


def masked(model, batch):
    return model.net(batch[0]).square(), (batch[0][:, :4] > 0.3).float()


def test_a_masked_sum_over_a_ranks_count_has_uneven_targets_and_a_ratio_of_sums_couples_samples():
    def mean(model, batch):
        errors, mask = masked(model, batch)
        return (errors * mask).sum() / mask.sum()

    def dice(model, batch):
        scores, mask = masked(model, batch)
        return 1 - 2 * (scores * mask).sum() / (scores.sum() + mask.sum())

    uneven, coupled = only_finding(lambda: fit(Model(mean))), only_finding(lambda: fit(Model(dice)))
    assert "uneven" in uneven.message and "gather" not in uneven.fix and "mask.sum()" in source_at(uneven)
    assert "gather(features)" in coupled.fix and "global_mean" not in coupled.fix


def test_a_loss_that_gathers_already_is_not_told_to():
    def loss(model, batch):
        keys, labels = guard.gather(batch[0][:, :4]), guard.gather(batch[1]).roll(4 * model.global_rank)
        return F.mse_loss(model.net(batch[0]) @ keys.T, (batch[1][:, None] == labels).float())

    finding = only_finding(lambda: fit(Model(loss)))
    assert finding.rule == "batch-coupled-loss" and "one order" in finding.fix and "gather(" not in finding.fix


def test_keys_gathered_without_gradient_leave_the_loss_equal():
    def job(gather):
        def loss(model, batch):
            queries, keys = model.net(batch[0]), gather(model, model.net(batch[0].flip(1)))
            return F.cross_entropy(queries @ keys.T, torch.arange(len(queries)) + model.global_rank * len(queries))

        return lambda: fit(Model(loss))

    finding = only_finding(job(lambda model, x: model.all_gather(x).flatten(0, 1)))
    assert finding.rule == "gradient-mismatch" and "loss is equal" in finding.message
    matches(job(lambda _, x: guard.gather(x)))


def test_a_queue_of_local_keys_is_named_at_the_step_that_reads_it():
    def job(gather):
        def loss(model, batch):
            features = model.net(batch[0])
            value = (features @ model.queue.clone().T).logsumexp(1).mean()
            model.queue.copy_(torch.cat([gather(features.detach()), model.queue])[:16])
            return value

        def run():
            model = Model(loss)
            model.register_buffer("queue", torch.randn(16, 4), persistent=False)
            fit(model)

        return run

    finding = only_finding(job(lambda x: x))
    assert (finding.rule, finding.subject, finding.step) == ("gradient-mismatch", "queue", 1)
    matches(job(guard.gather))


def test_a_layer_that_ddp_does_not_reduce_is_named():
    class Thawing(Model):
        def on_train_start(self):
            self.net[0].requires_grad_(True)

    def job():
        model = Thawing()
        model.net[0].requires_grad_(False)
        fit(model)

    finding = only_finding(job)
    assert (finding.rule, finding.subject) == ("gradient-mismatch", "net.0.weight")
    assert "does not average" in finding.message


def test_a_metric_object_in_the_step_is_never_the_cause():
    def loss(model, batch):
        model.spread(batch[0][:, 0], batch[0][:, 1])
        return classify(model, batch)

    def job():
        model = Model(loss, network(Standardise(lambda x: x)))
        model.spread = torchmetrics.MeanSquaredError()
        fit(model)

    assert only_finding(job).subject == "net.1"
