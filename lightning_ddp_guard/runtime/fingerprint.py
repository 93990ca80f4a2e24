"""64-bit digests of tensors, over their bytes in logical order: equal NaNs agree, and 0.0 is not -0.0."""

import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import xxhash
from torch import Tensor

CHUNK_BYTES = 4 << 20  # bounds every temporary copy
_MASK = (1 << 64) - 1
_PLAIN = (Tensor, torch.nn.Parameter)
# Odd multipliers, as signed 64-bit numbers.
_STRIDE, _MIXERS = -0x61C8864680B583EB, (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def combine(parts: Iterable[object]) -> str:
    """One digest of plain values, in order."""
    return xxhash.xxh3_64_hexdigest(repr(list(parts)).encode(errors="backslashreplace"))


def digests(tensors: Sequence[Tensor], as_on_device: bool = False) -> list[int]:
    """One digest a tensor. Tensors on an accelerator are read there; `as_on_device` sends all that way."""
    found = [0] * len(tensors)
    batches: dict[torch.device, _DeviceBatch] = {}
    for index, tensor in enumerate(tensors):
        if not as_on_device and _is_plain_on_host(tensor):
            found[index] = _host_digest(tensor, hash(tensor.shape) & _MASK)
            continue
        for number, piece in enumerate(_pieces(tensor)):
            if piece.is_cpu and not as_on_device:
                found[index] = _host_digest(piece, found[index])
            else:
                batches.setdefault(piece.device, _DeviceBatch()).add(index, number, piece)
        if not torch.nn.parameter.is_lazy(tensor) and not tensor.is_nested:
            found[index] ^= hash(tensor.shape) & _MASK
    for batch in batches.values():
        for index, number, value in batch.results():
            found[index] = xxhash.xxh3_64_intdigest(f"{number} {value}".encode(), found[index])
    return found


def _is_plain_on_host(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def _host_digest(tensor: Tensor, seed: int) -> int:
    if tensor.is_contiguous():
        return xxhash.xxh3_64_intdigest(_memory(tensor), seed)
    state = xxhash.xxh3_64(seed=seed)
    for piece in _chunks(tensor.detach()):
        state.update(_memory(piece))
    return state.intdigest()


def _memory(tensor: Tensor) -> bytes:
    size = tensor.nbytes
    return (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b""  # type: ignore[return-value]


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Any tensor as contiguous, dense pieces, cut by its shape alone."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = tensor.detach()
    if tensor.is_nested:
        parts = list(tensor.unbind())
    elif hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_quantized:
        parts = [tensor.int_repr(), tensor.dequantize()]
    elif tensor.is_mkldnn:
        parts = [tensor.to_dense()]
    elif tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        parts = [sparse.indices(), sparse.values()]
    else:
        yield from _chunks(tensor.as_subclass(Tensor))
        return
    for part in parts:
        yield from _pieces(part)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    size = tensor.numel() * tensor.element_size()
    if size <= CHUNK_BYTES:
        if size:
            yield tensor.resolve_conj().resolve_neg().contiguous()
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK_BYTES // (size // len(tensor)))):
            yield from _chunks(part)


class _DeviceBatch:
    """Digests the pieces on one device. Small ones share kernels, and the host waits once, at the end."""

    def __init__(self) -> None:
        self._owners: list[tuple[int, int]] = []
        self._waiting: list[Tensor] = []
        self._waiting_bytes = 0
        self._sums: list[Tensor] = []

    def add(self, index: int, number: int, piece: Tensor) -> None:
        raw = piece.as_strided((piece.numel(),), (1,)).view(torch.uint8)
        if len(raw) % 8 or raw.storage_offset() % 8:
            raw = torch.cat([raw, raw.new_zeros(-len(raw) % 8)])
        if self._waiting_bytes + len(raw) > CHUNK_BYTES:
            self._flush()
        self._owners.append((index, number))
        self._waiting.append(raw.view(torch.int64))
        self._waiting_bytes += len(raw)

    def _flush(self) -> None:
        pieces, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if len(pieces) == 1:
            positions = torch.arange(len(pieces[0]), device=pieces[0].device)
            self._sums.append(_mixed(pieces[0], positions).sum()[None])
        elif pieces:
            words = torch.cat(pieces)
            lengths = torch.tensor([len(piece) for piece in pieces]).to(words.device, non_blocking=True)
            ends = lengths.cumsum(0)
            starts = (ends - lengths).repeat_interleave(lengths, output_size=len(words))
            running = _mixed(words, torch.arange(len(words), device=words.device).sub_(starts)).cumsum_(0)
            self._sums.append(running[ends - 1].diff(prepend=ends.new_zeros(1)))

    def results(self) -> list[tuple[int, int, int]]:
        self._flush()
        return [(*owner, value) for owner, value in zip(self._owners, torch.cat(self._sums).tolist())]


def _mixed(words: Tensor, positions: Tensor) -> Tensor:
    """Scramble each word with its position. Every step is one-to-one, so one changed word always shows."""
    mixed = positions.add_(1).mul_(_STRIDE).add_(words)
    for multiplier in _MIXERS:
        mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF)).mul_(multiplier)
    return mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF))


def block_digests(tensor: Tensor, start: int, stop: int, blocks: int) -> tuple[int, list[int]]:
    """Digests of equal blocks of the flattened `tensor[start:stop]`, and the size of a block."""
    size = max(1, math.ceil((stop - start) / blocks))
    return size, digests(tensor.detach().reshape(-1)[start:stop].split(size))
