"""Comparing the tables that one rank of each kind has sent."""

import math
from collections.abc import Mapping, Sequence

ROUNDING = 4 * 2.0**-23  # a few units in float32's last place


def differing(tables: Mapping[int, Mapping[str, object]]) -> list[str]:
    """The names whose values differ, of those that every table gives a value for."""
    first, *others = tables.values()
    return [
        name
        for name, value in first.items()
        if all(table.get(name) is not None for table in (first, *others))
        and any(table[name] != value for table in others)
    ]


def differ_by_rounding(shown: Sequence[str]) -> bool:
    """Whether these are the `repr`s of floats that machines may have worked out a little differently."""
    try:
        numbers = [float(text) for text in shown if not text.lstrip("-").isdigit()]
    except ValueError:
        return False
    return len(numbers) == len(shown) and math.isclose(min(numbers), max(numbers), rel_tol=ROUNDING)


def for_every_rank(values: Mapping[int, str], digests: Sequence[str]) -> list[str]:
    known = {digests[rank]: value for rank, value in values.items()}
    return [known.get(digest, "something else") for digest in digests]
