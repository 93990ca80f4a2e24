"""Samples that came twice. Honest duplicates fall within a rank as readily as across ranks."""

import math
from collections.abc import Sequence

from lightning_ddp_guard.core.record import Frozen

CHANCE = 1e-7


class Pairs(Frozen):
    """Keys that came exactly twice, and the chance that such a pair falls on two ranks."""

    across: int = 0
    within: int = 0
    chance_across: float = 0.0


def pairs_of(keys: Sequence[Sequence[int | None]], skip_neighbours: bool = False) -> Pairs:
    places: dict[int, list[tuple[int, int]]] = {}
    for rank, own in enumerate(keys):
        for position, key in enumerate(own):
            if key is not None:
                places.setdefault(key, []).append((rank, position))
    twice = [(found[0], found[1]) for found in places.values() if len(found) == 2]
    if skip_neighbours:  # duplicates that lie side by side in unshuffled data are always dealt to two ranks
        twice = [(a, b) for a, b in twice if abs(a[1] - b[1]) > 1]
    sizes = [sum(key is not None for key in own) for own in keys]
    all_pairs = sum(sizes) * (sum(sizes) - 1)
    across = sum(a[0] != b[0] for a, b in twice)
    return Pairs(across, len(twice) - across, 1 - sum(n * (n - 1) for n in sizes) / all_pairs if all_pairs else 0)


def chance_if_honest(epochs: Sequence[Pairs]) -> float:
    """The binomial chance of as many pairs across ranks, if pairs fell anywhere."""
    across, total = sum(p.across for p in epochs), sum(p.across + p.within for p in epochs)
    each = max((p.chance_across for p in epochs), default=0)
    if not total or not 0 < each < 1 or across <= each * total:
        return 1.0
    logs = (
        math.lgamma(total + 1) - math.lgamma(k + 1) - math.lgamma(total - k + 1)
        + k * math.log(each) + (total - k) * math.log1p(-each)
        for k in range(across, total + 1)
    )  # fmt: skip
    return sum(map(math.exp, logs))
