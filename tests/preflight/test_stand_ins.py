"""A script for GPUs runs on CPU ranks as it is, cut short."""

import argparse
import itertools
import os
import time

import lightning.fabric
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from parity.kit import Model, fit, network, points
from preflight.scripts import checked, classify, first_answer, loud, on_gpu, runs_clean, sharded, start, train
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def test_cuda_is_stood_in_for():
    def job():
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2 and dist.is_nccl_available()
        device = torch.device("cuda", rank := int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl", init_method="tcp://head-node:1", device_id=device)
        dist.barrier(device_ids=[rank])
        made = [torch.zeros(2, device=device), torch.ones(2, pin_memory=True).to(rank), torch.cuda.FloatTensor(2)]
        made += [torch.rand(2, generator=torch.Generator("cuda"), device="cuda:0"), torch.ones(2).pin_memory().cuda()]
        assert torch.stack(made).shape == (5, 2) and torch.cuda.get_device_properties(device).total_memory
        dist.all_reduce(mean := torch.tensor(float(rank), device=device), dist.ReduceOp.AVG, dist.new_group([0, 1]))
        assert mean == 0.5 and Model().cuda().net(torch.ones(6).cuda()).shape == (4,)
        net = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d(12))).to(device)
        model, loader, scaler = torch.compile(on_gpu(net)), sharded(num_workers=32), torch.amp.GradScaler("cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
        for epoch in range(100_000):
            loader.sampler.set_epoch(epoch)
            for inputs, labels in loader:
                with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", torch.float16):
                    loss = classify(model, inputs.to(device, non_blocking=True), labels.cuda(rank))
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                torch.cuda.synchronize()
            torch.save(net.state_dict(), f"rank{rank}.pt")
            net.load_state_dict(torch.load(f"rank{rank}.pt", map_location=device))

    assert runs_clean(job).epochs >= 2


def test_a_script_that_spawns_eight_ranks_runs_on_two_and_is_judged_for_eight():
    def worker(rank, args):
        dist.init_process_group("nccl", rank=rank, world_size=args.world_size)
        assert args.world_size == dist.get_world_size() == 2
        data = points()
        train(loader=DataLoader(data, 4, sampler=DistributedSampler(data, args.world_size, rank)))

    assert runs_clean(lambda: mp.spawn(worker, (argparse.Namespace(world_size=8),), nprocs=8)).declared_ranks == 8


def test_fabric_runs_on_the_checks_ranks():
    def job():
        fabric = lightning.fabric.Fabric(accelerator="cuda", devices=4, num_nodes=2, precision="16-mixed")
        fabric.launch()
        net = network()
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
        loader = fabric.setup_dataloaders(DataLoader(points(), 4, shuffle=True))
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            optimizer.zero_grad()
            fabric.backward(classify(model, *batch))
            optimizer.step()

    answers = checked(job)
    assert (answers.exit_code(), answers.world_size, answers.parity.verdict) == (0, 8, "match")


def test_a_custom_kernel_is_named_with_its_line_and_the_way_out():
    def loss(model, inputs, labels):
        return torch.cuda.CUDAGraph()

    with pytest.raises(RuntimeError, match=r"(?s)test_stand_ins.py:\d+.*CUDAGraph\(\).*--accelerator gpu"):
        checked(lambda: train(loss))


def test_an_ordinary_error_gets_no_hint_of_gpus():
    with pytest.raises(RuntimeError, match="ZeroDivisionError") as raised:
        checked(lambda: train(lambda *_: 1 / 0))
    assert "--accelerator" not in str(raised.value)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(6), 0


def test_a_long_job_is_cut_with_its_evaluation_and_its_schedule_intact():
    def job():
        start()
        model, loader = on_gpu(), sharded(4000)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=900 * len(loader))
        for epoch in range(900):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad()
                classify(model, *batch).backward()
                optimizer.step()
                schedule.step()
            with torch.no_grad():
                assert len([model(inputs) for inputs, _ in DataLoader(Endless(), 4)]) > 0

    run = runs_clean(job)
    assert run.epochs >= 2 and run.steps <= 48


def test_a_loop_that_counts_on_its_loaders_length_keeps_it():
    def job():
        start()
        model, loader = on_gpu(), sharded(160)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(900):
            loader.sampler.set_epoch(epoch)
            batches = iter(loader)
            for _ in range(len(loader)):
                optimizer.zero_grad()
                classify(model, *next(batches)).backward()
                optimizer.step()

    assert runs_clean(job).steps >= 4


@pytest.mark.parametrize("lengths", [{"max_epochs": 900}, {"max_epochs": -1, "max_steps": 10**6}])
def test_a_long_trainer_is_cut_without_a_finding(lengths):
    def job():
        model = Model(validate=lambda m, batch: m.log("loss", m.loss(m, batch), sync_dist=True))
        fit(model, DataLoader(points(4000), 4, shuffle=True), DataLoader(points(4001), 4), **lengths)

    assert runs_clean(job).epochs >= 2


def test_a_deadlock_is_ended_and_explained_and_parity_still_answers():
    def after_epoch(model):
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))
        else:
            dist.barrier()

    answers = checked(lambda: train(after_epoch=after_epoch), given={"hang_timeout": 1.0})
    assert loud(answers.report().findings) == {"collective-mismatch"}
    assert (answers.exit_code(), answers.parity.verdict) == (1, "match")


def test_a_rank_that_evaluates_alone_is_no_hang():
    def after_epoch(model):
        time.sleep(0.3 * (dist.get_rank() == 0))

    answer, run = first_answer(lambda: train(after_epoch=after_epoch))
    assert not run.hung and loud(answer.findings) == set()
