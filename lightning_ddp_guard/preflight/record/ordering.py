"""Putting the ranks' samples back into the order of the one loader that they are shards of."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

MAX_READ = 1024  # samples, unless the ranks had more than half as many
_T = TypeVar("_T")


def in_order_of(
    own: Iterable[str], shards: Sequence[Sequence[_T]], content: Callable[[_T], str]
) -> tuple[list[_T], bool]:
    """The samples of all shards, and whether their order is known. `own` has the contents of the one loader.

    Contents serve any way of sharding. Where they tell nothing, the order is that of a `DistributedSampler`.
    """
    dealt = [(rank, i) for i in range(max(map(len, shards))) for rank, shard in enumerate(shards) if i < len(shard)]
    contents = {(rank, i): content(shards[rank][i]) for rank, i in dealt}
    waiting: dict[str, deque[tuple[int, int]]] = defaultdict(deque)
    for place in dealt:
        waiting[contents[place]].append(place)
    read: list[str] = []
    found: list[tuple[int, int]] = []
    for key in islice(own, max(MAX_READ, 2 * len(dealt))):
        read.append(key)
        if waiting[key]:
            found.append(waiting[key].popleft())
        if len(found) == len(dealt) or (not found and len(read) == len(dealt)):
            break
    placed, known = set(found), True
    if set(contents.values()) <= set(read):  # what is left over is padding, which comes last
        order = found + [place for place in dealt if place not in placed]
    elif len(shards[0]) > 1 and read[: len(shards[0])] == [contents[0, i] for i in range(len(shards[0]))]:
        order = sorted(dealt)  # a block for each rank, and the later ones lie beyond what was read
    else:
        order, known = dealt, False
    return [shards[rank][i] for rank, i in order], known
