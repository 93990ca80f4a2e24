"""Plain loops of many shapes: no alarm, and the weights that they have without the guard."""

import contextlib
import copy
import gc
import itertools
import os
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import Feed, Rows, generator
from support.loops import (
    epochs_of,
    evaluate,
    loss_of,
    loud,
    net,
    sgd,
    sharded,
    step,
    train,
    unwatched,
    watched,
    weights_of,
    wrapped,
)
from support.ranks import join_group, rank, world
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, Subset

SCRIPTS = {}


def script(*passes):
    """It returns its models. `passes` are rules that must have had evidence, so that quiet is not blind."""
    return lambda function: SCRIPTS.setdefault(function.__name__, (function, passes))


USUAL = ("repeated-epoch-order", "duplicated-data", "diverged-weights", "unsynced-gradients", "collective-mismatch")


@script(*USUAL, "split-leak", "dropped-samples", "uneven-batches", "non-finite-loss", "unused-parameters")
def preview_workers_scheduler_and_evaluation():
    model, loader = wrapped(net(nn.Dropout())), sharded(num_workers=1, persistent_workers=True)
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    validation = sharded(Rows(40, first=500))
    model(next(iter(loader))[0]).sum().backward()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        model.train()
        for batch in loader:
            step(optimizer, loss_of(model, batch))
        evaluate(model.eval(), validation)
        evaluate(model, loader)
        scheduler.step()
    return [model]


@script(*USUAL)
def rank_zero_evaluates_without_no_grad_and_reloads_the_best():
    model, loader = wrapped(), sharded()
    optimizer, best = sgd(model), copy.deepcopy(model.module.state_dict())
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            step(optimizer, loss_of(model, batch))
        if rank() == 0:
            for batch in DataLoader(Rows(40, first=500), 8):
                loss_of(model.module, batch)
        dist.barrier()
    if rank() == 0:
        model.module.load_state_dict(best)
    return [model]


@script(*USUAL)
def accumulation_across_epochs():
    model = wrapped()
    optimizer = sgd(model)
    for count, batch in enumerate(epochs_of(sharded(), 4), 1):
        with model.no_sync() if count % 4 else contextlib.nullcontext():
            loss_of(model, batch).backward()
        if count % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [model]


@script(*USUAL)
def gan():
    torch.manual_seed(rank())
    maker, critic = wrapped(nn.Linear(3, 6)), wrapped()
    makes, judges = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
    for count, (real, *_) in enumerate(epochs_of(sharded())):
        fake = maker(torch.randn(len(real), 3))
        judges.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        judges.step()
        if count % 3 == 0:
            step(makes, F.softplus(-critic(fake)).mean())
    return [maker, critic]


@script(*USUAL)
def teacher_and_student():
    student, teacher = wrapped(), wrapped()
    teacher.requires_grad_(False)
    optimizer, average = sgd(student), copy.deepcopy(student.module)
    for x, *_ in epochs_of(sharded()):
        step(optimizer, F.mse_loss(student(x), teacher(x)))
        with torch.no_grad():
            for follower in (teacher, *[average] * (rank() == 0)):
                for slow, fast in zip(follower.parameters(), student.parameters()):
                    slow.lerp_(fast, 0.1)
    return [student, teacher, average]


@script("collective-mismatch")
def join_with_uneven_inputs():
    model = wrapped()
    optimizer, loader = sgd(model), DataLoader(Rows(32 + 24 * rank(), first=100 * rank()), 8, shuffle=True)
    for _ in range(3):
        with Join([model]):
            for batch in loader:
                step(optimizer, loss_of(model, batch))
        dist.barrier()
    return [model]


@script(*USUAL)
def scaler_that_skips_its_first_steps():
    model, scaler = wrapped(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer = sgd(model)
    for batch in epochs_of(sharded()):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**21
    return [model]


@script(*USUAL)
def compiled_inside_and_around_ddp():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    models = [train(wrapped(torch.compile(net(), backend=backend, fullgraph=True)))]
    models.append(train(torch.compile(wrapped(), backend=backend)))
    return [*models, nn.ParameterList([torch.tensor(float(len(graphs)))])]


@script(*USUAL, "diverged-optimizer")
def sharded_optimizer():
    model = wrapped()
    return [train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))]


@script(*USUAL)
def group_that_is_made_again():
    first = train().module
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = os.environ["TEST_SECOND_PORT"]
    join_group()
    return [train(wrapped(first))]


@script(*USUAL)
def folds_whose_models_are_freed():
    for fold in range(3):
        model = train(loader=sharded(Rows(first=200 * fold)))
        kept, gone = copy.deepcopy(model.module), weakref.ref(next(model.parameters()))
        del model
        gc.collect()
        assert gone() is None
    return [kept]


@script(*USUAL)
def gradients_averaged_by_hand():
    model = net()
    optimizer = sgd(model)
    for batch in epochs_of(sharded()):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    return [model]


@script("repeated-epoch-order")
def weights_averaged_by_hand_after_each_epoch():
    model, loader = net(), sharded()
    optimizer = sgd(model)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            step(optimizer, loss_of(model, batch))
        flat = nn.utils.parameters_to_vector(model.parameters()).detach() / world()
        dist.all_reduce(flat)
        nn.utils.vector_to_parameters(flat, model.parameters())
    return [model]


@script("collective-mismatch")
def an_experiment_on_each_rank():
    model = net()
    return [train(model, DataLoader(Rows(), 8, shuffle=True), sgd(model, lr=0.1 * (1 + rank())))]


@script("diverged-weights", "unsynced-gradients")
def no_loader_at_all():
    model, rows, draws = wrapped(), Rows(), generator(rank())
    optimizer = sgd(model)
    for count in range(1, 25):
        picked = torch.randint(len(rows), (8,), generator=draws)
        model.require_backward_grad_sync = count % 3 == 0
        loss_of(model, (rows.features[picked], rows.labels[picked])).backward()
        if count % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [model]


@script("diverged-weights", "duplicated-data")
def uneven_loaders_that_go_round_for_ever():
    model, loader = wrapped(), DataLoader(Rows(24 + 16 * rank(), first=100 * rank()), 8, shuffle=True)
    optimizer = sgd(model)
    for batch in itertools.islice((batch for _ in itertools.count() for batch in loader), 20):
        step(optimizer, loss := loss_of(model, batch))
        dist.all_reduce(loss.detach())
    return [model]


@script(*USUAL)
def two_loaders_and_short_epochs():
    model, labelled, stream = wrapped(), sharded(), DataLoader(Feed(400, first=1000), 8)
    optimizer = sgd(model)
    for epoch in range(3):
        labelled.sampler.set_epoch(epoch)
        for one, other in itertools.islice(zip(labelled, stream), 4):
            step(optimizer, loss_of(model, one) + loss_of(model, other))
    return [model]


@script(*USUAL)
def attack_and_checkpointing():
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)

    model = wrapped(Recomputed(*net()))
    optimizer = sgd(model)
    for x, y, _ in epochs_of(sharded()):
        noise = nn.Parameter(torch.zeros_like(x))
        attack = torch.optim.Adam([noise])
        for _ in range(1 + rank()):
            step(attack, -loss_of(model.module, (x + noise, y)))
        step(optimizer, loss_of(model, (x + noise.detach(), y)))
    return [model]


@script(*USUAL)
def probe_that_rank_zero_fits_between_epochs():
    model, loader = wrapped(), sharded()
    optimizer = sgd(model)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            step(optimizer, loss_of(model, batch))
        if rank() == 0:
            train(nn.Linear(6, 4), DataLoader(Rows(first=500), 8))
        dist.barrier()
    return [model]


@script(*USUAL)
def a_latent_for_each_of_the_ranks_own_samples():
    model, latents = wrapped(), nn.Embedding(96, 6)
    optimizer, own = sgd(model), sgd(latents)
    for x, y, ids in epochs_of(DataLoader(Rows(48, first=48 * rank()), 8, shuffle=True)):
        own.zero_grad()
        step(optimizer, loss_of(model, (x + latents(ids), y)))
        own.step()
    return [model]


@script(*USUAL)
def an_evaluation_that_makes_up_for_drop_last_under_a_default_device():
    torch.set_default_device("cpu")
    model, loader, held_out = wrapped(), sharded(), Rows(41, first=500)
    optimizer, validation = sgd(model), DataLoader(held_out, 8, sampler=DistributedSampler(held_out, drop_last=True))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            torch.autograd.backward(loss_of(model, batch))
            optimizer.step()
        evaluate(model, validation)
        evaluate(model, DataLoader(Subset(held_out, [40])))
    return [model]


@script(*USUAL)
def two_passes_in_each_epoch():
    model, loader = wrapped(), sharded()
    optimizer = sgd(model)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for batch in itertools.chain(loader, loader):
            step(optimizer, loss_of(model, batch))
    return [model]


@script(*USUAL)
def optimizer_with_a_closure():
    model = wrapped()
    optimizer = sgd(model)
    for batch in epochs_of(sharded()):
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
    return [model]


@pytest.mark.parametrize("name", SCRIPTS)
def test_quiet_and_unchanged(launch, name):
    function, passes = SCRIPTS[name]

    def result():
        return weights_of(*function()), torch.get_rng_state().tolist()

    run = launch(watched(result)).finished()
    assert loud(run) == set(), run.logs[0]
    assert {rule: run.report["checks"][rule] for rule in passes if run.status(rule) != "passed"} == {}
    assert "warning" not in run.logs[0]
    assert run.results == launch(unwatched(result)).finished().results
