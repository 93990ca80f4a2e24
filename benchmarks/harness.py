"""Real ranks, forked from this process, and a Trainer that does nothing but train."""

import multiprocessing
import os
import socket
import sys
import tempfile

import lightning.pytorch as pl

from lightning_ddp_guard.runtime.hooks import Hooks


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(job, ranks=2, deadline=3600):
    """What `job()` returns on each rank."""
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        shared |= {"NODE_RANK": "0", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}

        def run(rank):
            os.chdir(folder)
            os.environ.update(shared, LOCAL_RANK=str(rank))
            with open(f"rank{rank}.log", "w") as sys.stderr:
                try:
                    results.put((rank, job()))
                except Exception as error:
                    results.put((rank, RuntimeError(f"rank {rank}: {error!r}")))
            results.close()
            results.join_thread()
            os._exit(0)

        processes = [fork.Process(target=run, args=(rank,)) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            found = dict(results.get(timeout=deadline) for _ in processes)
        finally:
            for process in processes:
                process.kill()
                process.join()
    if errors := [result for result in found.values() if isinstance(result, Exception)]:
        raise errors[0]
    return [found[rank] for rank in range(ranks)]


def make_trainer(strategy, steps, callbacks=()):
    return pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=strategy,
        max_steps=steps,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def seconds_in_guard(trainer):
    return sum(callback.run.meter.spent for callback in trainer.callbacks if isinstance(callback, Hooks))


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
