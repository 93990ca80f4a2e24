"""Reasons not to trust a result that was reached with measured noise. Any of them makes it inconclusive."""

from collections.abc import Iterator

from lightning_ddp_guard.parity.causes import Diagnosis
from lightning_ddp_guard.parity.experiment import Experiment
from lightning_ddp_guard.parity.gradients import Comparison

_LARGEST_ROUNDING = 0.03  # most faults start at about 0.05


def _too_noisy(comparison: Comparison) -> str:
    return (
        f"Two runs in one process differ by {comparison.noise:.1e}, so an error of {comparison.error:.1e}"
        " decides nothing. Use precision 32 or 64, and seed all that the step draws."
    )


def doubts_about_match(experiment: Experiment) -> Iterator[str]:
    for index, comparison in experiment.comparisons.items():
        excused = comparison.error > comparison.tolerance
        # Noise that comes from flipped ReLUs leaves the loss as it is.
        if comparison.error > _LARGEST_ROUNDING or (excused and experiment.differing_losses(index)):
            yield _too_noisy(comparison)


def doubts_about_difference(diagnosis: Diagnosis) -> Iterator[str]:
    experiment, comparison = diagnosis.experiment, diagnosis.comparison
    if comparison.noise > _LARGEST_ROUNDING and comparison.error < 10 * comparison.noise:
        yield _too_noisy(comparison)
    alike = experiment.steps_like(diagnosis.index).values()
    is_small = max(step.error for step in alike) < _LARGEST_ROUNDING
    if is_small and sum(step.differs for step in alike) == 1 < len(alike) and not diagnosis.has_other_signs:
        yield (
            f"One step differs by {comparison.error:.1e} although its layers and its loss agree, as when"
            " rounding flips a ReLU. Use precision 64, or more steps."
        )
    if experiment.alone.concatenated and not diagnosis.layers_agree and not diagnosis.is_batchnorm:
        yield (
            "The loader makes whole batches by itself, and their first dimension may not be the samples."
            " Let a DataLoader batch single samples."
        )
    yield from experiment.ranks[0].doubts + experiment.alone.doubts
