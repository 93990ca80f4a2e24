"""The fingerprint against one plain read of the same tensors, on one thread."""

import hashlib
import time

import torch

from benchmarks.harness import table
from lightning_ddp_guard.runtime.fingerprint import digests

WAYS = {
    "Plain read (`sum`)": lambda tensors: [tensor.sum() for tensor in tensors],
    "Fingerprint": digests,
    "Its device path, on the CPU": lambda tensors: digests(tensors, as_on_device=True),
    "`torch.hash_tensor`": lambda tensors: [torch.hash_tensor(tensor) for tensor in tensors],
    "SHA-1": lambda tensors: [hashlib.sha1(tensor.numpy()).digest() for tensor in tensors],
}


def row(name, count, megabytes):
    tensors = [torch.rand(megabytes * 250_000 // count) for _ in range(count)]
    best = dict.fromkeys(WAYS, float("inf"))
    for _ in range(5 if megabytes < 1000 else 3):
        for way, read in WAYS.items():
            start = time.perf_counter()
            read(tensors)
            best[way] = min(best[way], time.perf_counter() - start)
    plain, *others = best.values()
    return name, f"{plain * 1e3:.1f} ms", *(f"{seconds / plain:.2f}x" for seconds in others)


def main():
    cases = [("100 MB", 4, 100), ("1 GB", 40, 1000), ("100 MB as 10,000 tensors", 10_000, 100)]
    table(["Weights", *WAYS], (row(*case) for case in cases))
