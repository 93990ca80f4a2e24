"""Evidence by rank. A sequence of values is indexed by rank; no rank is taken as the truth."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

MAX_GROUPS = 6
MAX_RANGES = 8

Value = TypeVar("Value", bound=Hashable)
_team: ContextVar[Sequence[int]] = ContextVar("team", default=())


@contextmanager
def within(team: Sequence[int]) -> Iterator[None]:
    """A judge counts the ranks of its team from 0. In here, what it says of them bears their numbers in the job."""
    before = _team.set(team)
    try:
        yield
    finally:
        _team.reset(before)


def groups(values: Sequence[Value] | Mapping[int, Value]) -> dict[Value, list[int]]:
    """The ranks that hold each value, the largest group first."""
    found: dict[Value, list[int]] = {}
    for rank, value in sorted(values.items()) if isinstance(values, Mapping) else enumerate(values):
        found.setdefault(value, []).append(rank)
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def agree(values: Iterable[object]) -> bool:
    listed = list(values)
    return all(value == listed[0] for value in listed)


def one_of_each(values: Sequence[Hashable], limit: int = 4) -> list[int]:
    """The ranks to ask for details: one of each group, the largest first."""
    return [group[0] for group in groups(values).values()][:limit]


def odd_ranks(values: Sequence[Hashable]) -> list[int]:
    """The ranks outside the largest group; all of them where no group is the largest."""
    first, *rest = groups(values).values()
    if rest and len(rest[0]) == len(first):
        return list(range(len(values)))
    return sorted(rank for group in rest for rank in group)


def spans(ranks: Iterable[int]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for rank in sorted(map(team.__getitem__, ranks) if (team := _team.get()) else ranks):
        if found and found[-1][1] == rank - 1:
            found[-1] = (found[-1][0], rank)
        else:
            found.append((rank, rank))
    return found


def label(ranks: Iterable[int]) -> str:
    """`0`, `1-7` or `0,2,4-6`, cut after a few ranges."""
    found = spans(ranks)
    shown = ",".join(str(low) if low == high else f"{low}-{high}" for low, high in found[:MAX_RANGES])
    hidden = sum(high - low + 1 for low, high in found[MAX_RANGES:])
    return f"{shown},+{hidden}" if hidden else shown


def named(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {label(ranks)}"


def evidence(texts: Sequence[str] | Mapping[int, str]) -> dict[str, str]:
    """A finding's `ranks`: one line for each group of ranks that say the same."""
    found = list(groups(texts).items())
    cut = len(found) if len(found) <= MAX_GROUPS else MAX_GROUPS - 1
    lines = {label(ranks): text for text, ranks in sorted(found[:cut], key=lambda item: item[1][0])}
    if rest := found[cut:]:
        lines[label(rank for _, ranks in rest for rank in ranks)] = f"{len(rest):,} other values"
    return lines
