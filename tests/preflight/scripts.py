"""Plain loops as people write them for GPUs and for days, and the ways to check one."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity.kit import network, points
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard.preflight import resuming
from lightning_ddp_guard.preflight.launch.launcher import launching
from lightning_ddp_guard.preflight.launch.options import CheckOptions, ParityOptions, UserScript
from lightning_ddp_guard.preflight.questions import ask_all
from lightning_ddp_guard.preflight.record.rehearsals import Rehearsal
from lightning_ddp_guard.preflight.runtime import Runtime

OPTIONS = ParityOptions(timeout=90)


def start():
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def on_gpu(net=None):
    return DistributedDataParallel((network() if net is None else net).cuda(), [torch.cuda.current_device()])


def sharded(count=64, batch=4, **settings):
    data = points(count)
    return DataLoader(data, batch, sampler=DistributedSampler(data), pin_memory=True, **settings)


def classify(model, inputs, labels):
    return F.cross_entropy(model(inputs), labels)


def train(loss=classify, model=None, loader=None, after_epoch=lambda model: None, lr=0.1):
    if not dist.is_initialized():
        start()
    model, loader = model or on_gpu(), loader or sharded()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for epoch in range(100_000):
        loader.sampler.set_epoch(epoch)
        model.train()
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss(model, inputs.cuda(non_blocking=True), labels.to("cuda")).backward()
            optimizer.step()
        after_epoch(model)


def loud(findings):
    return {finding.rule for finding in findings if finding.at_least("warning")}


def checked(job, **asked):
    return ask_all(UserScript(job), OPTIONS, CheckOptions(**asked), lambda _: None)


def first_answer(job, world_size=None, reference=None):
    """The runtime rules alone, and rank 0's account of the run."""
    with launching(UserScript(job), OPTIONS) as launcher:
        runtime = Runtime(launcher, Rehearsal({}, reference), lambda _: None)
        assert runtime.failed is None, runtime.failed.failure.details
        return runtime.answer(world_size or runtime.first.declared_ranks or 2), runtime.first


def runs_clean(job):
    answer, run = first_answer(job)
    assert loud(answer.findings) == set()
    assert not [mark for mark in answer.marks if mark[1] == "crashed"]
    return run


def third_answer(job):
    with launching(UserScript(job), OPTIONS) as launcher:
        ranks = launcher.rehearse(Rehearsal({}))
        assert ranks[0].failure is None, ranks[0].failure.details
        return resuming.ask(launcher, Rehearsal({}), ranks, lambda _: None)
