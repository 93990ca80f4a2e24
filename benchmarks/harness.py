"""Real ranks, forked from this process, and a Trainer that does nothing but train."""

import multiprocessing
import os
import socket
import sys
import tempfile

import lightning.pytorch as pl

from lightning_ddp_guard.frameworks.trainer.driver import RUNNING

FORK = multiprocessing.get_context("fork")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(job, ranks=2):
    """What `job()` returns on each rank."""
    return side_by_side([job], ranks)[0]


def side_by_side(jobs, ranks=2, deadline=3600):
    """Runs the jobs at once, each on ranks of its own."""
    results, ports = FORK.Queue(), set()
    while len(ports) < len(jobs):
        ports.add(free_port())
    with tempfile.TemporaryDirectory() as folder:
        shared = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
        shared["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

        def run(side, port, rank):
            os.chdir(folder)
            os.environ.update(shared, MASTER_PORT=str(port), LOCAL_RANK=str(rank))
            with open(f"side{side}-rank{rank}.log", "w") as sys.stderr:
                try:
                    results.put(((side, rank), jobs[side]()))
                except Exception as error:
                    results.put(((side, rank), RuntimeError(f"rank {rank}: {error!r}")))
            results.close()
            results.join_thread()
            os._exit(0)

        seats = [(side, port, rank) for side, port in enumerate(ports) for rank in range(ranks)]
        processes, found = [FORK.Process(target=run, args=seat) for seat in seats], {}
        try:
            for process in processes:
                process.start()
            for _ in processes:
                seat, found[seat] = results.get(timeout=deadline)
                if isinstance(found[seat], Exception):
                    raise found[seat]
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [[found[side, rank] for rank in range(ranks)] for side in range(len(jobs))]


def make_trainer(strategy, steps, callbacks=(), **options):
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
        **options,
    )


def seconds_in_guard(trainer):
    return RUNNING[trainer].stage.cost.meter.spent if trainer in RUNNING else 0.0


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
