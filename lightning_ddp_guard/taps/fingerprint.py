"""64-bit digests of tensors, over their bytes in logical order: equal NaNs agree, and 0.0 is not -0.0."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import xxhash
from torch import Tensor

from lightning_ddp_guard.taps.device_fingerprint import DeviceDigests, Span, is_in_order, memory_of
from lightning_ddp_guard.taps.memory import local_shard

CHUNK_BYTES = 4 << 20  # bounds every temporary copy on the host
_MASK = (1 << 64) - 1
_PLAIN = (Tensor, torch.nn.Parameter)


def combine(parts: Iterable[object]) -> str:
    """One digest of plain values, in order."""
    return xxhash.xxh3_64_hexdigest(repr(list(parts)).encode(errors="backslashreplace"))


def digests(tensors: Sequence[Tensor], as_on_device: bool = False) -> list[int]:
    """One digest a tensor. Tensors on an accelerator are read there; `as_on_device` sends all that way.

    A DTensor has the digest of its local shard.
    """
    reader = _Reader(as_on_device)
    for tensor in map(local_shard, tensors):
        if not as_on_device and _is_dense(tensor) and tensor.is_cpu and is_in_order(tensor):
            reader.add_from_host(tensor)  # the common case, kept short
        else:
            shapeless = torch.nn.parameter.is_lazy(tensor) or tensor.is_nested
            reader.add(() if shapeless else tensor.shape, _spans(tensor))
    return reader.digests()


def block_digests(tensor: Tensor, start: int, stop: int, blocks: int) -> tuple[int, list[int]]:
    """Digests of equal blocks of the flattened `tensor[start:stop]`, and the size of a block.

    Of a DTensor it is the local shard that is flattened.
    """
    size = max(1, math.ceil((stop - start) / blocks))
    tensor = local_shard(tensor).detach()
    if not _is_dense(tensor):
        return size, digests(tensor.reshape(-1)[start:stop].split(size))
    reader, stop = _Reader(as_on_device=False), min(stop, tensor.numel())
    for first in range(start, stop, size):
        last = min(first + size, stop)
        reader.add((last - first,), [Span(tensor, first, last)])
    return size, reader.digests()


class _Reader:
    """Reads each span where it lies, and waits for each device once."""

    def __init__(self, as_on_device: bool) -> None:
        self._as_on_device = as_on_device
        self._found: list[int] = []
        self._devices: dict[torch.device, tuple[DeviceDigests, list[int]]] = {}

    def add_from_host(self, tensor: Tensor) -> None:
        self._found.append(xxhash.xxh3_64_intdigest(memory_of(tensor, 0, tensor.nbytes), hash(tensor.shape) & _MASK))

    def add(self, shape: tuple[int, ...], spans: Iterable[Span]) -> None:
        digest = hash(shape) & _MASK
        for span in spans:
            if span.tensor.is_cpu and not self._as_on_device:
                digest = _host_digest(span, digest)
            elif span.nbytes:
                if (device := span.tensor.device) not in self._devices:
                    self._devices[device] = DeviceDigests(device), []
                on_device, owners = self._devices[device]
                on_device.add(span)
                owners.append(len(self._found))
        self._found.append(digest)

    def digests(self) -> list[int]:
        for on_device, owners in self._devices.values():
            for owner, digest in zip(owners, on_device.finish()):
                self._found[owner] = xxhash.xxh3_64_intdigest(digest, self._found[owner])
        return self._found


def _host_digest(span: Span, seed: int) -> int:
    if is_in_order(span.tensor):
        start = span.start * span.tensor.element_size()
        return xxhash.xxh3_64_intdigest(memory_of(span.tensor, start, span.nbytes), seed)
    state = xxhash.xxh3_64(seed=seed)
    for part in span.split(CHUNK_BYTES):
        copy = part.flat()
        state.update(memory_of(copy, 0, copy.nbytes))
    return state.intdigest()


def _is_dense(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def _spans(tensor: Tensor) -> Iterator[Span]:
    """The dense tensors that any tensor is made of."""
    if _is_dense(tensor):
        yield Span.whole(tensor)
    elif not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
        for part in _parts(tensor.detach()):
            yield from _spans(part)


def _parts(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.is_nested:
        return tensor.unbind()
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in inner if isinstance(part, Tensor)]  # a device mesh may be named too
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.as_subclass(Tensor)]
