"""The ranks' records beside that of one process, step by step."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lightning_ddp_guard.preflight.compare import gradients
from lightning_ddp_guard.preflight.compare.gradients import GradientComparison
from lightning_ddp_guard.preflight.record.records import OptimizerStep, ProcessRecord, TensorKeys
from lightning_ddp_guard.preflight.record.store import DiskStore


@dataclass(frozen=True)
class ComparedRuns:
    store: DiskStore
    ranks: list[ProcessRecord]
    one_process: ProcessRecord
    comparisons: dict[int, GradientComparison]  # of what the optimizer is given, by the index of its step
    after_backward: dict[int, GradientComparison]  # likewise, ahead of hooks and clipping

    @property
    def gradients_differ(self) -> bool:
        return any(comparison.differs for comparison in self.comparisons.values())

    @property
    def agree_only_at_the_optimizer(self) -> bool:
        return not self.gradients_differ and any(comparison.differs for comparison in self.after_backward.values())

    @property
    def dtype(self) -> str:
        """The coarsest in use."""
        return gradients.dtype_name(max(self.one_process.epsilon, self.ranks[0].epsilon))

    def precision_notes(self) -> list[str]:
        names = ", ".join(sorted({name for record in (*self.ranks, self.one_process) for name in record.switched_off}))
        if not names:
            return []
        if self.dtype in ("float16", "bfloat16"):
            return [f"Switched off: {names}. The script's own casts to 16 bits remain, and set the tolerance."]
        return [f"Compared in {self.dtype}. Switched off: {names}. --keep-precision keeps the script's own settings."]

    def allowing_for_noise(self, repeated: ProcessRecord) -> "ComparedRuns":
        """`repeated` is the one process again, with slightly other weights."""
        given = self._with_noise(self.comparisons, repeated, lambda step: step.given)
        after_backward = self._with_noise(self.after_backward, repeated, lambda step: step.gradients)
        return replace(self, comparisons=given, after_backward=after_backward)

    def _with_noise(
        self,
        comparisons: dict[int, GradientComparison],
        repeated: ProcessRecord,
        gradient: Callable[[OptimizerStep], TensorKeys],
    ) -> dict[int, GradientComparison]:
        found = dict(comparisons)
        for index, (ours, again) in enumerate(zip(self.one_process.steps, repeated.steps)):
            if index in found:
                noise = gradients.distances(self.store, gradient(ours), gradient(again))
                found[index] = replace(found[index], repeated=noise)
        # Rounding comes in rare jumps, as when a ReLU flips, so one step alone may not show it.
        return {
            index: replace(comparison, other_noise=max(found[i].noise for i in self.steps_of_same_optimizer(index)))
            for index, comparison in found.items()
        }

    def steps_of_same_optimizer(self, index: int) -> dict[int, GradientComparison]:
        steps = self.one_process.steps
        return {i: c for i, c in self.comparisons.items() if steps[i].optimizer == steps[index].optimizer}

    def differing_losses(self, index: int) -> tuple[float, float] | None:
        """The ranks' mean loss and one process's, for the step's first backward pass where they differ."""
        tolerance = max(1e-5, self.comparisons[index].tolerance / 30, 2 * self.one_process.loss_epsilon)
        losses = [record.steps[index].passes.losses for record in (*self.ranks, self.one_process)]
        for *on_ranks, one_process in zip(
            *losses if len(set(map(len, losses))) == 1 else ([sum(own)] for own in losses)
        ):
            mean = sum(on_ranks) / len(on_ranks)
            if not math.isclose(mean, one_process, rel_tol=tolerance, abs_tol=tolerance / 100):
                return mean, one_process
        return None

    def batch_sizes(self, index: int) -> tuple[int, int] | None:
        """Of rank 0 and of one process, where a DataLoader has counted the samples."""
        batch = self.one_process.steps[index].batch
        logs = (
            next((log for log in record.loaders if log.passes and not log.validates), None) for record in self.ranks
        )
        sizes = [sum(part.size for part in log.passes[0][batch : batch + 1]) if log else 0 for log in logs]
        return (sizes[0], sum(sizes)) if all(sizes) else None

    def ranks_got_the_same_samples(self) -> bool:
        if len(self.ranks) == 1:  # the others are its tensor-parallel peers
            return False
        training = [[log.passes for log in record.loaders if not log.validates] for record in self.ranks]
        known = any(batch.collated for passes in training[0] for batches in passes for batch in batches)
        if not any(training[0]):  # a plain loop that finds its own batches
            return all(record.inputs == self.ranks[0].inputs != [] for record in self.ranks)
        return known and all(passes == training[0] for passes in training)


def step_schedule(record: ProcessRecord) -> tuple[tuple[int, int], ...]:
    return tuple((step.batch, step.optimizer) for step in record.steps)


def took_the_same_inputs(ranks: list[ProcessRecord], one_process: ProcessRecord) -> bool:
    """Whether a plain loop's model got the same samples for each step, in whichever order."""
    together = [sorted(itertools.chain(*inputs)) for inputs in zip(*(record.inputs for record in ranks))]
    return len(together) == len(one_process.inputs) and all(
        len(ours) == len(theirs) > 0 and np.allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        for ours, theirs in zip(together, one_process.inputs)
    )


def compare_runs(store: DiskStore, ranks: list[ProcessRecord], one_process: ProcessRecord) -> ComparedRuns:
    """Steps at which one process has no finite gradient, as when a loss scale overflows, are left out."""
    tolerance = gradients.tolerance(max(one_process.epsilon, ranks[0].epsilon))
    given, after_backward = {}, {}
    for index, (ours, theirs) in enumerate(zip(one_process.steps, ranks[0].steps)):
        comparison = GradientComparison(gradients.distances(store, ours.given, theirs.given), tolerance)
        if math.isfinite(comparison.norm) and (comparison.norm or comparison.error):
            given[index] = after_backward[index] = comparison
            if (ours.gradients, theirs.gradients) != (ours.given, theirs.given):
                earlier = gradients.distances(store, ours.gradients, theirs.gradients)
                after_backward[index] = GradientComparison(earlier, tolerance)
    return ComparedRuns(store, ranks, one_process, given, after_backward)
