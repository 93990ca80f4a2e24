"""Tensors and samples on disk, each under the digest of its bytes, so that what repeats is kept once."""

import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import torch
import xxhash
from torch import Tensor

from lightning_ddp_guard.preflight.record.records import NotComparable

MAX_BYTES = 8 * 2**30  # for each process


def _tensor_from(raw: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not raw:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(raw), dtype=dtype).view(shape)


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _local_class(base: type, module: str, name: str) -> type:
    return [cls for cls in _subclasses(base) if (cls.__qualname__, cls.__module__) == (name, module)][-1]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> tuple[Callable[..., object], tuple[object, ...]]:
        # torch would write a view's whole storage, which for a sample is often the whole dataset.
        if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            dense = value.detach().cpu().resolve_conj().resolve_neg()
            flat = dense.clone(memory_format=torch.contiguous_format).view(-1)
            return _tensor_from, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape))
        # The process that reads this runs the same script, so it has defined the same local classes.
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return _local_class, (value.__base__, value.__module__, value.__qualname__)
        return NotImplemented


def pack(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


def try_to_pack(value: object) -> bytes | None:
    try:
        return pack(value)
    except Exception:  # a user's object can refuse in any way
        return None


def digest(packed: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(packed)


class DiskStore:
    """The folder is private to one check, and holds only what its own processes wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._written = 0

    def put(self, packed: bytes) -> str:
        key = digest(packed)
        if not (self.folder / key).exists():
            self._written += len(packed)
            if self._written > MAX_BYTES:
                raise NotComparable(
                    f"One process would record more than {MAX_BYTES / 2**30:g} GiB of samples, weights and"
                    " gradients. Use fewer steps, a smaller batch or a smaller model."
                )
            draft = self.folder / f"{key}.{os.getpid()}"
            draft.write_bytes(packed)
            draft.replace(self.folder / key)
        return key

    def get(self, key: str) -> object:
        return pickle.loads((self.folder / key).read_bytes())

    def tensor(self, key: str) -> Tensor:
        return cast(Tensor, self.get(key))
