"""What reading a tensor or an array would cost in memory."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

SMALL_BYTES = 4 << 20
Values = TypeVar("Values", Tensor, np.ndarray)


class Mapping(NamedTuple):
    start: int
    stop: int
    is_shared: bool
    has_file: bool


def mappings() -> Iterator[Mapping]:
    """This process's memory. Only Linux lists it."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, access, _, _, inode = line.split(maxsplit=5)[:5]
            start, _, stop = span.partition(b"-")
            yield Mapping(int(start, 16), int(stop, 16), access.endswith(b"s"), inode != b"0")


def is_large_mapping(values: Tensor | np.ndarray) -> bool:
    """Whether it lies in a mapped file or in shared memory, where each page that is read adds to this process."""
    if values.nbytes <= SMALL_BYTES or (isinstance(values, Tensor) and not values.is_cpu):
        return False
    address = values.data_ptr() if isinstance(values, Tensor) else values.ctypes.data
    perhaps = not isinstance(values, Tensor) or not values.untyped_storage().resizable()
    return next((mapping.has_file for mapping in mappings() if mapping.start <= address < mapping.stop), perhaps)


def thinned(tensor: Values, values: int, keep: int | None = None) -> Values:
    """A view of at most about `values` entries on an even grid. Dimension `keep` stays whole, and is not counted."""
    steps, sizes = [1] * tensor.ndim, [1 if dim == keep else size for dim, size in enumerate(tensor.shape)]
    while math.prod(sizes) > max(values, 1):
        dim = sizes.index(max(sizes))
        steps[dim] = 2 * steps[dim] + 1  # odd, so that it does not fall in step with a power of two
        sizes[dim] = -(-tensor.shape[dim] // steps[dim])
    return tensor[tuple(slice(None, None, step) for step in steps)]


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, which can be read without a collective. Any other tensor is itself."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError)


def is_transformed(tensor: Tensor) -> bool:
    """Inside `vmap` or `torch.func.grad`, from which it must not escape."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)
