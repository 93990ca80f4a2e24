"""How the ranks of a job relate to each other, as one of them sees it."""

import functools
import zlib
from collections.abc import Collection, Iterable
from typing import Literal

from lightning_ddp_guard.core.record import Frozen

Team = tuple[int, ...]  # ranks that are compared with each other, in order
# Every rank; those that must keep in step; those that hold one model; those that split the data; those with one batch.
Among = Literal["all", "loop", "model", "data", "batch"]


@functools.lru_cache(64)
def key_of(team: Team) -> str:
    """Short, and the same on all its ranks. It begins with their number."""
    return f"{len(team)}:{zlib.crc32(repr(team).encode()):x}"


def size_of(key: str) -> int:
    return int(key.partition(":")[0])


def spanned(rank: int, lines: Iterable[Team]) -> Team:
    """The part of a mesh that these lines through `rank` span."""
    found = {rank}
    for line in lines:
        found = {corner + other - rank for corner in found for other in line}
    return tuple(sorted(found))


class Topology(Frozen):
    """A mesh, as the lines that run through this rank. DDP's has one, along which the data is split."""

    rank: int = 0
    world_size: int = 1
    data_lines: tuple[Team, ...] = ()  # these ranks get different samples
    batch_lines: tuple[Team, ...] = ()  # tensor-parallel peers, which get the same
    sequence_lines: tuple[Team, ...] = ()  # these may load one batch, and each take a part of it
    is_sharded: bool = False
    is_unsynced: bool = False  # nothing of torch's averages gradients along some data line
    why_no_weights: str = ""  # where a rank's tensors are no part of the model that can be named
    why_unknown: str = ""  # where the lines cannot be told
    why_no_peers: str = ""  # for a job of several processes that the guard cannot reach; it then has one rank

    @classmethod
    def of_replicas(cls, rank: int, world_size: int) -> "Topology":
        return cls(rank, world_size, (tuple(range(world_size)),))

    @functools.cached_property
    def everyone(self) -> Team:
        return tuple(range(self.world_size))

    @functools.cached_property
    def data(self) -> Team:
        """This rank's data-parallel group."""
        return spanned(self.rank, self.data_lines)

    @functools.cached_property
    def batch(self) -> Team:
        return spanned(self.rank, self.batch_lines)

    @functools.cached_property
    def model(self) -> Team:
        """Other ranks hold another model, or parts of this one by means that cannot be seen."""
        return spanned(self.rank, self._lines)

    @property
    def _lines(self) -> tuple[Team, ...]:
        return (*self.data_lines, *self.batch_lines, *self.sequence_lines)

    def replicas(self, mesh: Collection[int], replicated: Iterable[Team]) -> Team:
        """Who holds the same bytes of a tensor on the ranks of `mesh` that is `replicated` along some lines."""
        beyond = (line for line in self._lines if sum(rank in mesh for rank in line) == 1)
        return spanned(self.rank, (*replicated, *beyond))

    @property
    def why_no_replicas(self) -> str:
        """Empty where every rank holds the same bytes of the whole model."""
        if self.why_unknown or self.why_no_weights:
            return self.why_unknown or self.why_no_weights
        if self.is_sharded:
            return "ranks hold shards of the model"
        return "" if len(self.data) == self.world_size else "only groups of ranks are copies of each other"
