"""The fingerprint against one plain read of the same tensors, on one thread, and its kernels on a device."""

import hashlib
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness import table
from lightning_ddp_guard.taps.fingerprint import digests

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


class Kernels(TorchDispatchMode):
    """Counts what a GPU would launch. Results that have a place already are not computed, so no memory is read."""

    launched = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not op.is_view and "empty" not in op.__name__:
            # CUDA's `cat` takes about 128 tensors in one kernel.
            self.launched += 1 + sum(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(args)) // 128
        return kwargs.get("out", args[0]) if op._schema.is_mutable else op(*args, **kwargs)


def kernels_for_a_billion(megabytes):
    """Of one pass over a billion float32 parameters, in tensors of this size."""
    tensor = torch.empty(int(megabytes * 250_000))
    with Kernels() as kernels:
        digests([tensor] * round(1e9 / len(tensor)), as_on_device=True)
    return kernels.launched


def main():
    cases = [("100 MB", 4, 100), ("1 GB", 40, 1000), ("100 MB as 10,000 tensors", 10_000, 100)]
    table(["Weights", *WAYS], (row(*case) for case in cases))
    sizes = (1, 4, 5.6, 8.4, 16, 64, 1000)  # 5.6 MB fills buckets worst, and 8.4 MB is the least that is read in place
    table(
        ["A billion float32 parameters, in tensors of", "Kernels a pass"],
        ((f"{size:,} MB", f"{kernels_for_a_billion(size):,}") for size in sizes),
    )
