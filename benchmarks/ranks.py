"""One audit with many simulated ranks on a real TCPStore, and one job with 16 real ranks."""

import re
import resource
import statistics
import time

import lightning.pytorch as pl
import torch
from torch.distributed import TCPStore

import lightning_ddp_guard as guard
from benchmarks import models
from benchmarks.harness import free_port, make_trainer, on_ranks, table
from lightning_ddp_guard.core.topology import key_of
from lightning_ddp_guard.peers.channel import Channel, after
from lightning_ddp_guard.peers.connection import StoreConnection

SIZES = (8, 64, 256, 1024)
AUDITS = 5


def simulate(records, judge):
    """Each simulated rank has a connection of its own, and hands in a real record with measured values of its own."""
    texts = [re.sub(r"(\.\d{6})\d+", rf"\g<1>{rank}", text) for rank, text in enumerate(records)]
    size, text, most = len(texts), texts[0], resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    port = free_port()
    server = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    clients = [TCPStore("127.0.0.1", port) for _ in range(size - 1)]
    channel = Channel(StoreConnection(server), "bench", 0, size)
    leading, serving, keys = [], [], []
    for audit in map(str, range(AUDITS)):
        start = time.perf_counter()
        for rank, client in enumerate(clients, 1):
            client.append(channel.key(audit, "records"), f"{rank} {texts[rank]}\n")
            client.add(channel.key(audit, "count"), 1)
        handed_in = time.perf_counter()
        channel.exchange(audit, text, judge, after(60), after(60))
        judged = time.perf_counter()
        for client in clients:
            client.check([channel.key(audit, "verdict")])
            client.get(channel.key(audit, "verdict"))
        leading.append(judged - handed_in)
        serving.append(time.perf_counter() - judged + handed_in - start)
        keys.append(server.num_keys())
    channel.connection.close()
    times = (f"{statistics.median(seconds) * 1e3:.1f} ms" for seconds in (leading, serving))
    return f"{size:,}", f"{len(text):,} B", *times, f"{keys[-1] - keys[0]:+}"


def simulated():
    rows, exchange = [], Channel.exchange

    def also_simulated(channel, name, text, judge, *deadlines):
        if channel.rank == 0 and name.startswith("batch/100/"):
            for size in SIZES:
                rows.append(simulate([text.replace(key_of((0, 1)), key_of(tuple(range(size))))] * size, judge))
        return exchange(channel, name, text, judge, *deadlines)

    Channel.exchange = also_simulated
    make_trainer("ddp_guard", 101).fit(models.tiny())
    return rows


class FlipsABit(pl.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if (trainer.global_rank, trainer.global_step) == (11, 5):
            module.network[0].weight.data.view(torch.int32)[0, 0] ^= 64


def sixteen():
    try:
        make_trainer("ddp_guard", 20, [FlipsABit()]).fit(models.tiny())
    except guard.DDPGuardError as error:
        return error.findings[0].message
    return "Nothing was found."


def main():
    header = ["Ranks", "A record", "Rank 0 reads, judges and publishes", "The others' requests, one after another"]
    table([*header, f"Keys left by {AUDITS - 1} more audits"], on_ranks(simulated)[0])
    print("\n16 real ranks, one bit flipped on rank 11:", *set(on_ranks(sixteen, ranks=16)))
