"""Extra memory on rank 0, which also judges."""

import ctypes
import os
import platform
import re
from pathlib import Path

import lightning.pytorch as pl
import psutil

from benchmarks import models
from benchmarks.harness import make_trainer, on_ranks, table

STEPS = 30_000


def return_freed_memory():
    """Otherwise glibc keeps freed tensors, and the peak swings by hundreds of MB with the heap's layout."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 128 * 1024)


def peak():
    """Of resident memory, in MB."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak_over_stock(make):
    def peak_under(strategy):
        def job():
            return_freed_memory()
            os.environ["DDP_GUARD_FAIL_ON"] = "never"
            model = make()
            reset_peak()  # what making it took is not the fit's
            make_trainer(strategy, 8).fit(model)
            return peak()

        return on_ranks(job)[0]

    return f"{peak_under('ddp_guard') - peak_under('ddp'):+.0f} MB"


class Resident(pl.Callback):
    def __init__(self):
        self.megabytes = []

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step in (1000, STEPS - 1):
            self.megabytes.append(psutil.Process().memory_info().rss / 1e6)


def growth():
    def job():
        resident = Resident()
        make_trainer("ddp_guard", STEPS, [resident]).fit(models.tiny(batch=50, samples=10_000_000))
        return resident.megabytes[1] - resident.megabytes[0]

    return on_ranks(job)[0]


def main():
    rows = [
        ("Peak over stock, at 1 GB of weights", peak_over_stock(models.one_gigabyte)),
        ("The same, with a 200 MB `uint8` attribute that differs by rank", peak_over_stock(models.large_attribute)),
        ("The same, with a 1 GB queue that differs by rank", peak_over_stock(models.large_queue)),
        ("The same, with a 4 GB memory-mapped dataset", peak_over_stock(models.memory_mapped)),
        ("The same, with a dataset of a million file names", peak_over_stock(models.million_files)),
        (f"Growth from step 1,000 to {STEPS:,}, one epoch of 10 million samples", f"{growth():+.1f} MB"),
    ]
    table(["Resident memory of rank 0", "Measured"], rows)
