"""The shape that a script's mesh gets on few ranks."""

import math
from collections.abc import Sequence

MAX_RANKS = 8  # that are started unasked


class NeedsRanks(BaseException):
    """Past the script's own handlers."""

    def __init__(self, shape: Sequence[int], ranks: int) -> None:
        super().__init__(
            f"has a mesh of {' x '.join(map(str, shape))}, which needs {ranks} ranks: pass --ranks {ranks}"
        )
        self.ranks = ranks


def fit(shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    """Only the outermost dimension changes, so that the script's own `rank // size` and `rank % size` stay right.

    A size of 0 is the script's `world_size // size` on too few ranks.
    """
    if math.prod(shape) == ranks:
        return tuple(shape)
    if ranks == 1:
        return (1,) * len(shape)
    outer = next((dim for dim, size in enumerate(shape) if size != 1), 0)
    inner = max(1, math.prod(shape[outer + 1 :]))
    least = 2 * inner if 2 * inner <= MAX_RANKS else inner
    if ranks < least or ranks % inner:
        raise NeedsRanks(shape, max(least, ranks + -ranks % inner))
    return (*shape[:outer], ranks // inner, *shape[outer + 1 :])
