"""Reasons not to trust a result that was reached with measured noise. Any of them makes it inconclusive."""

import math
from collections.abc import Iterator

from lightning_ddp_guard.preflight.compare.causes import Diagnosis
from lightning_ddp_guard.preflight.compare.gradients import GradientComparison
from lightning_ddp_guard.preflight.compare.runs import ComparedRuns

_LARGEST_ROUNDING = 0.03  # most faults start at about 0.05
DRAWS_APART = (
    "draws random numbers that cannot be given to the same samples in one process. Draw them in the dataset, or"
    " switch them off for this check."
)


def _too_noisy(comparison: GradientComparison) -> str:
    return (
        f"Two runs in one process differ by {comparison.noise:.1e}, so an error of {comparison.error:.1e}"
        " decides nothing. Use precision 32 or 64, and seed all that the step draws."
    )


def reasons_against_match(runs: ComparedRuns) -> Iterator[str]:
    for index, comparison in runs.comparisons.items():
        excused = comparison.error > comparison.tolerance
        # Noise that comes from flipped ReLUs leaves the loss as it is.
        if comparison.error > _LARGEST_ROUNDING or (excused and runs.differing_losses(index)):
            yield _too_noisy(comparison)


def reasons_against_mismatch(diagnosis: Diagnosis) -> Iterator[str]:
    runs, comparison = diagnosis.runs, diagnosis.comparison
    if runs.dtype == "float16" and not math.isfinite(comparison.error):
        yield (
            "The ranks' float16 gradient overflows where that of one process does not, as is usual while a loss"
            " scale settles. Compare in float32, or start from a smaller scale."
        )
    if comparison.noise > _LARGEST_ROUNDING and comparison.error < 10 * comparison.noise:
        yield _too_noisy(comparison)
    alike = runs.steps_of_same_optimizer(diagnosis.index).values()
    is_small = max(step.error for step in alike) < _LARGEST_ROUNDING
    if is_small and sum(step.differs for step in alike) == 1 < len(alike) and not diagnosis.has_other_signs:
        yield (
            f"One step differs by {comparison.error:.1e} although its layers and its loss agree, as when"
            " rounding flips a ReLU. Use precision 64, or more steps."
        )
    if diagnosis.divides_by_a_constant_batch:
        yield "The summed loss is divided by a rank's batch size as a constant. Divide by the batch's own length."
    if runs.one_process.concatenated and not diagnosis.layers_agree and not diagnosis.is_batchnorm:
        yield (
            "The loader makes whole batches by itself, and their first dimension may not be the samples."
            " Let a DataLoader batch single samples."
        )
    yield from runs.ranks[0].inconclusive_reasons + runs.one_process.inconclusive_reasons
