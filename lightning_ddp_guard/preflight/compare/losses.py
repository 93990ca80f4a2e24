"""Why the ranks' losses do not average to one process's: uneven numbers of targets, or samples that are coupled."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.preflight.record.observations import Passes, Reduction

_SAME_WEIGHT = 1e-4


@dataclass(frozen=True)
class Term:
    """The means or sums that one line makes for one backward pass: on each rank, and in one process."""

    on_ranks: list[list[Reduction]]
    alone: list[Reduction]
    tolerance: float

    @property
    def line(self) -> Line | None:
        return self.alone[0].line

    def _is_total(self, total: float) -> bool:
        gap = total - sum(reduction.total for reduction in self.alone)
        return abs(gap) <= self.tolerance * sum(reduction.magnitude for reduction in self.alone)

    @property
    def is_global(self) -> bool:
        """Every rank computes it on the whole batch."""
        return all(self._is_total(sum(reduction.total for reduction in made)) for made in self.on_ranks)

    @property
    def adds_up(self) -> bool:
        """Each target costs on its rank what it costs in one process."""
        return self._is_total(sum(reduction.total for made in self.on_ranks for reduction in made))

    @property
    def couples_samples(self) -> bool:
        # A line that runs once for each sample may go on to any function of that sample.
        goes_into_a_function = self._runs_equally_often and not all(reduction.linear for reduction in self.alone)
        return not self.is_global and (goes_into_a_function or not self.adds_up)

    @property
    def _runs_equally_often(self) -> bool:
        return all(len(made) == len(self.alone) for made in self.on_ranks)

    def uneven_counts(self) -> list[float] | None:
        """What each rank divides by, if that gives a target another weight on each."""
        for alone, *on_ranks in zip(self.alone, *self.on_ranks) if self._runs_equally_often else ():
            weights = [reduction.weight for reduction in on_ranks]
            if not math.isclose(min(weights), max(weights), rel_tol=_SAME_WEIGHT):
                return [_divisor(reduction, alone) for reduction in on_ranks]
        return None

    @property
    def is_a_plain_sum(self) -> bool:
        """Over the batch: it weighs the same however many samples it has."""
        ours, alone = self.on_ranks[0][0], self.alone[0]
        return alone.kind == "sum" and self.adds_up and math.isclose(ours.slope, alone.slope, rel_tol=_SAME_WEIGHT)


def _divisor(reduction: Reduction, alone: Reduction) -> float:
    """A sum is divided elsewhere, so its divisor is known only as a share of one process's."""
    return reduction.count if reduction.kind == "mean" else alone.slope / reduction.slope


def terms(on_ranks: Sequence[Passes], alone: Passes, tolerance: float) -> list[Term]:
    def of_one_pass(runs: Sequence[list[Reduction]]) -> Iterator[Term]:
        by_line: dict[tuple[Line | None, str], list[list[Reduction]]] = defaultdict(lambda: [[] for _ in runs])
        for index, reductions in enumerate(runs):
            for reduction in reductions:
                by_line[reduction.line, reduction.kind][index].append(reduction)
        return (Term(made[:-1], made[-1], tolerance) for made in by_line.values() if all(made))

    by_run = [passes.reductions for passes in (*on_ranks, alone)]
    if len(set(map(len, by_run))) > 1:  # passes that hold other samples can be compared only as a whole
        by_run = [[[reduction for reductions in run for reduction in reductions]] for run in by_run]
    passes = zip(*by_run)
    return [term for runs in passes for term in of_one_pass(runs)]
