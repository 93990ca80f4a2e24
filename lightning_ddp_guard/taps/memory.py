"""What reading a tensor or an array would cost in memory."""

import math
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

SMALL_BYTES = 4 << 20
Values = TypeVar("Values", Tensor, np.ndarray)


def is_large_mapping(values: Tensor | np.ndarray) -> bool:
    """Whether it lies in a mapped file or in shared memory, where each page that is read adds to this process."""
    if values.nbytes <= SMALL_BYTES or (isinstance(values, Tensor) and not values.is_cpu):
        return False
    address = values.data_ptr() if isinstance(values, Tensor) else values.ctypes.data
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return not isinstance(values, Tensor) or not values.untyped_storage().resizable()
    for mapping in mappings:
        span, _, _, _, inode = mapping.split(maxsplit=5)[:5]
        start, _, stop = span.partition(b"-")
        if int(start, 16) <= address < int(stop, 16):
            return inode != b"0"
    return False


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
