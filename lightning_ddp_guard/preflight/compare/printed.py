"""Printed numbers, on the ranks and in one process. Only an exact relation between them is a finding."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import location
from lightning_ddp_guard.core.ranks import evidence
from lightning_ddp_guard.preflight.record.records import PrintedAt, PrintedNumber, ProcessRecord
from lightning_ddp_guard.preflight.rules import MetricParity

Relation = Literal["share", "evaluation share", "sum", "1/N"]
_ROUNDING = 2e-5
_COARSEST = 0.01  # a last digit that is worth more than this could make a factor by chance


class Suspect(NamedTuple):
    at: PrintedAt
    on_ranks: dict[int, float]  # those that print it
    alone: PrintedNumber

    @property
    def value(self) -> float:
        return self.on_ranks[0]

    def equal(self, one: float | None, other: float | None, roundings: float = 2) -> bool:
        """`roundings`: how many printed numbers went into the two."""
        allowed = roundings * self.alone.unit / 2 + _ROUNDING * abs(self.alone.value)
        return one is not None and other is not None and abs(one - other) <= allowed

    def value_in(self, record: ProcessRecord | None) -> float | None:
        return found.value if record and (found := record.printed.get(self.at)) else None

    def relations(self, ranks: int) -> list[Relation]:
        """Those that these values leave possible."""
        value, alone, found = self.value, self.alone.value, list[Relation]()
        all_print, is_local = len(self.on_ranks) == ranks, len(set(self.on_ranks.values())) > 1
        if self.alone.moment != "in a pass" and (is_local or not all_print):
            adds_up = self.equal(sum(self.on_ranks.values()), alone, ranks + 1)
            found += ["share"] if (adds_up if all_print else 0.3 < value / alone * ranks < 1.7) else []
            found += ["evaluation share"] if self.alone.moment == "after an evaluation" else []
        if not is_local and (self.alone.unit or 1) <= _COARSEST * min(abs(value), abs(alone)):
            found += ["sum"] if self.equal(value, ranks * alone, ranks + 1) else []
            found += ["1/N"] if self.equal(ranks * value, alone, ranks + 1) else []
        return found


def suspects(ranks: Sequence[ProcessRecord], one_process: ProcessRecord) -> list[Suspect]:
    found = []
    for at, alone in one_process.printed.items():
        on_ranks = {rank: record.printed[at].value for rank, record in enumerate(ranks) if at in record.printed}
        if 0 in on_ranks and alone.value and on_ranks[0]:
            suspect = Suspect(at, on_ranks, alone._replace(unit=max(alone.unit, ranks[0].printed[at].unit)))
            if not suspect.equal(suspect.value, alone.value, 8) and not _is_printed_whole_too(suspect, ranks[0]):
                found.append(suspect)
    return found


def _is_printed_whole_too(suspect: Suspect, rank_zero: ProcessRecord) -> bool:
    """Then the script knows that this one is a rank's own."""
    others = (
        n
        for n in rank_zero.printed.values()
        if n.moment == suspect.alone.moment and bool(n.unit) == bool(suspect.alone.unit)
    )
    return any(suspect.equal(other.value, suspect.alone.value) for other in others)


def finding(suspect: Suspect, relation: Relation, ranks: int, reduce: str) -> Finding:
    what, fix = {
        "share": (
            "it is rank 0's share of a total",
            f"sum it over the ranks with {reduce} before it is printed, or divide by this rank's own count",
        ),
        "evaluation share": (
            "it covers rank 0's share of the evaluation alone",
            f"sum the total and the count over the ranks with {reduce}, and divide then",
        ),
        "sum": ("it is the sum of the ranks' means", "divide it by the number of ranks"),
        "1/N": ("it is 1/N of that", "leave out the division by the number of ranks, or sum where it is averaged"),
    }[relation]
    return MetricParity.finding(
        "warning",
        suspect.alone.label,
        f"For the same samples and weights, {ranks} ranks print {suspect.value:.6g} where one process prints"
        f" {suspect.alone.value:.6g}: {what}.",
        fix=fix,
        consequence="The number, and whatever is chosen by it, depends on the ranks.",
        ranks=evidence({rank: f"{value:.6g}" for rank, value in suspect.on_ranks.items()}),
        stage="parity",
        location=location(suspect.at.line),
    )
