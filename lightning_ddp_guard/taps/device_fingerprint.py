"""Digests that are computed where the tensors lie, in few kernels and little memory.

The bytes are read as 64-bit words, in zero-padded blocks of ROWS x COLUMNS. Each block's row sums and column sums
are scrambled into one number, and the host hashes those. Any change to at most three words of a block changes its
sums. One that keeps them all, such as +d, -d, -d, +d on the corners of a rectangle, is not seen.
"""

import ctypes
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

ROWS, COLUMNS = 63, 65  # odd, because an even number of flipped top bits adds up to nothing
BLOCK_BYTES = ROWS * COLUMNS * 8
BUCKET_BLOCKS = 512  # 16 MB: what is copied at a time. Spans of over half that are read on their own
BATCH_BLOCKS = 4096  # whose sums, 4 MB, are scrambled together
_GOLDEN = -0x61C8864680B583EB  # odd, as a signed 64-bit number
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_in_order(tensor: Tensor) -> bool:
    """Whether memory holds its very values, one after another."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


class Span(NamedTuple):
    """Elements `start` to `stop` of a dense tensor, in logical order. It holds no copy."""

    tensor: Tensor
    start: int
    stop: int

    @classmethod
    def whole(cls, tensor: Tensor) -> "Span":
        return cls(tensor, 0, tensor.numel())

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.tensor.element_size()

    def split(self, nbytes: int) -> Iterator["Span"]:
        step = nbytes // self.tensor.element_size()
        for start in range(self.start, self.stop, step):
            yield Span(self.tensor, start, min(start + step, self.stop))

    def flat(self) -> Tensor:
        """A vector: a view if that can be, or else a copy of these elements alone."""
        tensor, size = self.tensor.detach(), self.stop - self.start
        if is_in_order(tensor):
            return tensor.as_strided((size,), (1,), int(tensor.storage_offset()) + self.start)
        return self.copy_to(tensor.new_empty(size))

    def copy_to(self, vector: Tensor) -> Tensor:
        done = 0
        for box in _boxes(self.tensor.detach(), self.start, self.stop):
            vector[done : done + box.numel()].view(box.shape).copy_(box)
            done += box.numel()
        return vector


def _boxes(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that cover a range of the flattened tensor: the end of a row, whole rows, the start of a row."""
    if stop - start == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    while start < stop:
        index, within = divmod(start, row)
        if within or stop - start < row:
            taken = min(row - within, stop - start)
            yield from _boxes(tensor[index], within, within + taken)
        else:
            taken = (stop - start) // row * row
            yield tensor[index : index + taken // row]
        start += taken


def memory_of(tensor: Tensor, start: int, nbytes: int) -> bytes:
    """Part of the buffer of a host tensor that is in order. It is valid while the tensor lives."""
    if not nbytes:
        return b""
    return (ctypes.c_char * nbytes).from_address(tensor.data_ptr() + start)  # type: ignore[return-value]


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


class DeviceDigests:
    """One digest for each span that is added. The host waits once, in `finish`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sizes: list[int] = []  # of each span, in bytes
        self._waiting: list[tuple[int, Tensor]] = []  # small pieces that will share a bucket, by span
        self._waiting_blocks = 0
        self._scratch: Tensor | None = None
        self._zeros = torch.zeros(BLOCK_BYTES, dtype=torch.uint8, device=device)
        self._keys = torch.arange(1, 2 * (ROWS + COLUMNS), 2, device=device).mul_(_GOLDEN)
        self._sums = self._keys.new_empty((BATCH_BLOCKS, ROWS + COLUMNS))
        self._filled = 0
        self._numbers: list[Tensor] = []  # one for each block
        self._owners: list[tuple[int, int]] = []  # whose those are, in runs: the span, and how many blocks

    def add(self, span: Span) -> None:
        owner, nbytes = len(self._sizes), span.nbytes
        self._sizes.append(nbytes)
        if nbytes > BUCKET_BLOCKS // 2 * BLOCK_BYTES:
            # In pairs of blocks, since a complex128 is two words.
            cut = span.stop - nbytes % (2 * BLOCK_BYTES) // span.tensor.element_size()
            self._read_large(span._replace(stop=cut))
            self._owners.append((owner, nbytes // (2 * BLOCK_BYTES) * 2))
            span = span._replace(start=cut)
        if blocks := _blocks(span.nbytes):
            if self._waiting_blocks + blocks > BUCKET_BLOCKS:
                self._read_waiting()
            self._waiting.append((owner, span.flat()))
            self._waiting_blocks += blocks

    def finish(self) -> list[bytes]:
        self._read_waiting()
        self._scramble()
        numbers = (torch.cat(self._numbers) if len(self._numbers) > 1 else self._numbers[0]).cpu()
        # The length tells padding from zeros.
        states, done = [xxhash.xxh3_64(seed=size) for size in self._sizes], 0
        for owner, blocks in self._owners:
            states[owner].update(memory_of(numbers, 8 * done, 8 * blocks))
            done += blocks
        return [state.digest() for state in states]

    def _read_large(self, span: Span) -> None:
        offset = (span.tensor.storage_offset() + span.start) * span.tensor.element_size()
        if is_in_order(span.tensor) and offset % 8 == 0:
            self._sum(span.flat())
            return
        for part in span.split(BUCKET_BLOCKS * BLOCK_BYTES):
            self._sum(part.copy_to(self._bucket(part.nbytes).view(part.tensor.dtype)))

    def _read_waiting(self) -> None:
        if not self._waiting:
            return
        # `cat` copies element by element, so it gets the widest that fits every piece.
        edges = (n for _, p in self._waiting for n in (p.nbytes, int(p.storage_offset()) * p.element_size()))
        width = math.gcd(8, *edges)
        word, parts = _WORDS[width], []
        zeros = self._zeros.view(word)
        for owner, piece in self._waiting:
            self._owners.append((owner, _blocks(piece.nbytes)))
            parts.append(piece.view(word))
            if missing := -piece.nbytes % BLOCK_BYTES:
                parts.append(zeros[: missing // width])
        self._sum(torch.cat(parts, out=self._bucket(self._waiting_blocks * BLOCK_BYTES).view(word)))
        self._waiting, self._waiting_blocks = [], 0

    def _bucket(self, nbytes: int) -> Tensor:
        if self._scratch is None or len(self._scratch) < nbytes:
            self._scratch = None  # freed first
            self._scratch = self._zeros.new_empty(nbytes)
        return self._scratch[:nbytes]

    def _sum(self, vector: Tensor) -> None:
        blocks = vector.view(torch.int64).view(-1, ROWS, COLUMNS)
        while len(blocks):
            if self._filled == BATCH_BLOCKS:
                self._scramble()
            room = BATCH_BLOCKS - self._filled
            now, blocks = blocks[:room], blocks[room:]
            sums = self._sums[self._filled : self._filled + len(now)]
            torch.sum(now, 2, out=sums[:, :ROWS])
            torch.sum(now, 1, out=sums[:, ROWS:])
            self._filled += len(now)

    def _scramble(self) -> None:
        """Each step is one-to-one, and each sum has an odd multiplier of its own."""
        sums, self._filled = self._sums[: self._filled], 0
        low, high = sums.view(torch.int32).view(-1, 2).unbind(1)
        for _ in range(3):
            low.bitwise_xor_(high)  # a product carries changes upwards only
            sums.mul_(self._keys)
        self._numbers.append(sums.sum(1))
