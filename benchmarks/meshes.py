"""An audit on a mesh: its cost against a rank's shard, and its verdict for 64 x 16 simulated ranks."""

import json
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import memory, models
from benchmarks.harness import on_ranks, table
from benchmarks.ranks import simulate
from lightning_ddp_guard import watching
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.topology import key_of
from lightning_ddp_guard.engine.auditor import Auditor
from lightning_ddp_guard.peers.channel import Channel

WIDTH = 1024
DATA, TENSOR = 64, 16


def start(every_n_steps, **sizes):
    watching.watch(every_n_steps=every_n_steps)
    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    torch.manual_seed(0)
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def train(model, width, steps, replicas, replica):
    data, optimizer = models.Made(100_000, (width,)), torch.optim.SGD(model.parameters(), 1e-3)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, replicas, replica), collate_fn=tuple)
    for _, (inputs, _) in zip(range(steps), loader):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def audits_of_a_shard(layers, shards):
    """The ranks share few cores, so the time is this thread's own."""
    mesh, audit, seconds, peaks = start(1, replicate=2, shard=shards), Auditor.audit, [], []
    memory.return_freed_memory()

    def measured(auditor, point, *args):
        before, began = memory.reset_peak(), time.thread_time()
        met = audit(auditor, point, *args)
        if point is Point.BATCH:
            seconds.append(time.thread_time() - began)
            peaks.append(memory.peak() - before)
        return met

    Auditor.audit = measured
    model = nn.Sequential(*(fully_shard(nn.Linear(WIDTH, WIDTH), mesh=mesh) for _ in range(layers)))
    train(fully_shard(model, mesh=mesh), WIDTH, 7, dist.get_world_size(), dist.get_rank())
    return statistics.median(seconds), statistics.median(peaks)


def shard_row(layers, shards):
    seconds, peaks = zip(*on_ranks(lambda: audits_of_a_shard(layers, shards), ranks=2 * shards))
    size = layers * WIDTH**2 * 4 / 1e6
    return (
        f"{size:.0f} MB",
        f"2 x {shards}",
        f"{size / shards:.0f} MB",
        f"{min(seconds) * 1e3:.1f} ms",
        f"{max(peaks):+.1f} MB",
    )


def on_the_large_mesh(text, rank):
    """A real rank's records, addressed to the teams that this rank has."""
    first = rank - rank % TENSOR
    teams = {
        key_of((0, 1)): range(first, first + TENSOR),
        key_of((0, 2)): range(rank % TENSOR, DATA * TENSOR, TENSOR),
        key_of((0, 1, 2, 3)): range(DATA * TENSOR),
    }
    for small, large in teams.items():
        text = text.replace(json.dumps(small), json.dumps(key_of(tuple(large))))
    return text


def verdict():
    mesh, rows, exchange = start(100, data=2, tensor=2), [], Channel.exchange

    def also_simulated(channel, name, text, judge, *deadlines):
        if channel.rank == 0 and name.startswith("batch/100/"):
            rows.append(simulate([on_the_large_mesh(text, rank) for rank in range(DATA * TENSOR)], judge))
        return exchange(channel, name, text, judge, *deadlines)

    Channel.exchange = also_simulated
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.LayerNorm(8))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(fully_shard(model, mesh=mesh["data"]), 8, 102, 2, mesh["data"].get_local_rank())
    return rows


def main():
    rows = (shard_row(*size) for size in ((16, 1), (32, 2), (64, 4), (64, 2), (64, 1)))
    table(["Model", "Replicas x shards", "A rank's shard", "CPU time of an audit", "Its peak memory"], rows)
    ((_, size, seconds, *_),) = on_ranks(verdict, ranks=4)[0]
    print(f"\nA simulated {DATA} x {TENSOR} mesh, with records of {size}: rank 0's verdict takes {seconds}.")
