import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import Classifier, Manual, fit, shuffled, trained
from support.ranks import rank, world
from torch.distributed import all_gather

import lightning_ddp_guard as guard


def with_loss(function):
    return type("Model", (Classifier,), {"loss": function})()


def raw_gather(model, z):
    parts = [torch.empty_like(z) for _ in range(world())]
    all_gather(parts, z)
    return parts


def own_part_back(model, z):
    parts = raw_gather(model, z)
    parts[rank()] = z
    return torch.cat(parts)


def into_tensor(model, z):
    with torch.no_grad():
        dist.all_gather_into_tensor(everyone := z.new_empty(2 * len(z), 12), z)
    return everyone


def reduced(model, z):
    dist.all_reduce(z := z.clone())
    return torch.cat([z, z])


def for_logging(model, z):
    model.log("spread", model.all_gather(z).std())
    return torch.cat([z, z])


GATHERS = {
    "self.all_gather": (lambda model, z: model.all_gather(z).flatten(0, 1), True),
    "raw": (lambda model, z: torch.cat(raw_gather(model, z)), True),
    "own part back": (own_part_back, True),
    "into a tensor": (into_tensor, True),
    "all_reduce": (reduced, True),
    "the block": (lambda model, z: guard.gather(z), False),
    "sync_grads": (lambda model, z: model.all_gather(z, sync_grads=True).flatten(0, 1), False),
    "detached keys": (lambda model, z: model.all_gather(z.detach()).flatten(0, 1), False),
    "for logging": (for_logging, False),
}


@pytest.mark.parametrize("name", GATHERS)
def test_gather_without_gradient(launch, name):
    gather, fires = GATHERS[name]

    def loss(model, batch):
        z = model.body(batch[0])
        logits = F.normalize(z) @ F.normalize(gather(model, z)).T
        return F.cross_entropy(logits, torch.arange(8) + 8 * rank()) + Classifier.loss(model, batch)

    run = launch(lambda: trained(with_loss(loss), max_epochs=1)).finished()
    assert run.status("gather-without-gradient") == ("fired" if fires else "passed")
    assert all("test_loss.py" in finding["message"] for finding in run.findings("gather-without-gradient"))


def masked(batch, skipped):
    return batch[1].masked_fill(torch.arange(len(batch[1])) < skipped, -100)


def by_mask(logits, labels):
    mask = (labels >= 0).float()
    return (F.cross_entropy(logits, labels, reduction="none") * mask).sum() / mask.sum().clamp(min=1)


def reweighted(logits, labels):
    count = (labels >= 0).sum()
    return F.cross_entropy(logits, labels) * count / guard.gather(count).float().mean()


def by_global_mean(logits, labels):
    return guard.global_mean(F.cross_entropy(logits, labels, reduction="sum"), (labels >= 0).sum())


MEANS = {
    "cross entropy": (F.cross_entropy, ["warning"]),
    "a mask": (by_mask, ["warning"]),
    "a selection": (lambda logits, labels: 0.5 * logits[labels >= 0].square().mean() + 1, ["warning"]),
    "reweighted": (reweighted, []),
    "global_mean": (by_global_mean, []),
}


@pytest.mark.parametrize("name", MEANS)
def test_uneven_loss_weight(launch, name):
    mean, severities = MEANS[name]
    model = with_loss(lambda model, batch: mean(model(batch[0]), masked(batch, 5 * rank())))
    run = launch(lambda: trained(model, guarded={"find_unused_parameters": name == "a mask"})).finished()
    assert [finding["severity"] for finding in run.findings("uneven-loss-weight")] == severities
    assert run.status("uneven-loss-weight") != "skipped"


def test_a_small_gap_is_a_note(launch):
    model = with_loss(lambda model, batch: F.cross_entropy(model(batch[0]), masked(batch, rank())))
    assert launch(lambda: trained(model)).quiet().finding("uneven-loss-weight")["severity"] == "info"


def test_uneven_micro_batches(launch):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), masked(batch, len(model.seen[model.current_epoch]) % 16 // 2))

    run = launch(lambda: trained(with_loss(loss), accumulate_grad_batches=2))
    assert run.finding("uneven-loss-weight")["message"].startswith("Micro-batches")


def test_a_short_last_batch_is_no_uneven_weight(launch):
    assert not launch(lambda: trained(Classifier(), shuffled(52), accumulate_grad_batches=2)).findings(
        "uneven-loss-weight"
    )


@pytest.mark.parametrize("extra", [0, 2])
def test_uneven_accumulation(launch, extra):
    class Model(Manual):
        def training_step(self, batch, index):
            optimizer, passes = self.optimizers(), 2 + extra * rank()
            optimizer.zero_grad()
            for number in range(passes):
                with optimizer.toggle_model(sync_grad=number == passes - 1):
                    self.manual_backward(self.loss(batch) / passes)
            optimizer.step()

    assert launch(lambda: trained(Model())).quiet().status("uneven-accumulation") == ("fired" if extra else "passed")


def skipping(ranks, replacement):
    class Model(Classifier):
        def training_step(self, batch, index):
            return replacement(self.loss(batch)) if index == 2 and rank() in ranks else self.loss(batch)

    return Model()


def fresh_zero(loss):
    return torch.zeros((), requires_grad=True)


@pytest.mark.parametrize(("culprit", "unused"), [(0, False), (1, True)])
def test_disconnected_loss(launch, culprit, unused):
    run = launch(lambda: fit(skipping([culprit], fresh_zero), guarded={"find_unused_parameters": unused})).stopped()
    assert f"On rank {culprit}, the loss of batch 2" in run.finding("disconnected-loss")["message"]


def test_losses_that_keep_the_ranks_in_step_are_quiet(launch):
    launch(lambda: trained(skipping([1], lambda loss: 0 * loss))).quiet()
    launch(lambda: trained(skipping([0, 1], fresh_zero))).quiet()
    launch(lambda: trained(skipping([1], fresh_zero), accumulate_grad_batches=2)).quiet()


def test_non_finite_loss_names_where_it_began(launch):
    finding = launch(lambda: fit(skipping([1], lambda loss: loss * torch.nan))).stopped().finding("non-finite-loss")
    assert finding["step"] == 2 and "on rank 1, at step 2" in finding["message"]


def test_a_non_finite_loss_with_finite_weights_is_a_warning(launch):
    run = launch(lambda: trained(skipping([0], lambda loss: loss + torch.inf))).finished()
    assert run.finding("non-finite-loss")["severity"] == "warning"
    assert launch(lambda: trained(skipping([0], lambda loss: loss + 1e30))).status("non-finite-loss") == "passed"
