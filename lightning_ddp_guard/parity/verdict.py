"""The whole check: what to run next, and what the results allow us to say."""

import tempfile
from dataclasses import replace
from pathlib import Path

from lightning_ddp_guard.core.text import first_few
from lightning_ddp_guard.parity import metrics
from lightning_ddp_guard.parity.causes import Diagnosis
from lightning_ddp_guard.parity.doubts import doubts_about_difference, doubts_about_match
from lightning_ddp_guard.parity.experiment import Experiment, Progress
from lightning_ddp_guard.parity.launch import Launcher
from lightning_ddp_guard.parity.outcome import Outcome
from lightning_ddp_guard.parity.records import CouldNotRun, Job, NotComparable, Plan, Settings

_LARGEST_ERROR = 1e30  # JSON has no infinity
_RANDOM = (
    "draws random numbers other than dropout, and they are not the same on the ranks and in one process. Draw"
    " them in the dataset, or switch them off for this check."
)


def check(job: Job, settings: Settings, progress: Progress) -> Outcome:
    outcome = Outcome(settings.ranks)
    with tempfile.TemporaryDirectory(prefix="ddp-guard-parity-", ignore_cleanup_errors=True) as folder:
        launcher = Launcher(job, settings, Path(folder))
        try:
            experiment = Experiment(
                launcher, settings, Plan(settings.steps, sync_batchnorm=settings.accept_batchnorm), progress
            )
            outcome.notes += experiment.ranks[0].notes
            if settings.accept_batchnorm:
                outcome.notes.append("BatchNorm was compared as if it were synchronised.")
            is_batchnorm = _judge_gradients(experiment, outcome)
            _judge_metrics(experiment, settings, outcome)
            if is_batchnorm:
                _look_past_batchnorm(launcher, settings, progress, outcome)
        except NotComparable as error:
            outcome.reasons.append(str(error))
    return outcome


def _judge_gradients(experiment: Experiment, outcome: Outcome) -> bool:
    """Returns whether the cause is an unsynchronised BatchNorm."""
    ranks, alone, comparisons = experiment.ranks, experiment.alone, experiment.comparisons
    if not comparisons:
        raise NotComparable("Every gradient is zero or not finite. Use more steps, or a model that trains.")

    def diagnose() -> Diagnosis | None:
        differs = any(comparison.differs for comparison in comparisons.values())
        return Diagnosis(experiment) if differs else None

    diagnosis = diagnose()
    # A BatchNorm that turns equal input into other output is proof, whatever else goes on in the step.
    is_batchnorm = diagnosis is not None and diagnosis.is_batchnorm
    doubts = []
    if diagnosis and not is_batchnorm:
        drew_apart = len({trace.steps[diagnosis.index].draws for trace in (*ranks, alone)}) > 1
        if drew_apart or "training" in experiment.repeated.private_draws:
            doubts.append(f"The training step {_RANDOM}")
        else:
            experiment.allow_for_noise()
            diagnosis = diagnose()
            is_batchnorm = diagnosis is not None and diagnosis.is_batchnorm
            doubts += doubts_about_difference(diagnosis) if diagnosis else doubts_about_match(experiment)
    worst = max(comparisons.values(), key=lambda comparison: comparison.error)
    outcome.steps, outcome.tolerance = len(comparisons), min(worst.allowed, _LARGEST_ERROR)
    outcome.gradient_error = min(worst.error, _LARGEST_ERROR)
    if doubts:
        outcome.reasons.append(doubts[0])
    elif diagnosis:
        outcome.findings.append(diagnosis.finding())
    elif experiment.ranks_got_the_same_samples():
        outcome.reasons.append("All ranks train on the same samples, which hides most faults. Shard the data.")
    else:
        outcome.gradients_agree = True
    return is_batchnorm and not doubts


def _judge_metrics(experiment: Experiment, settings: Settings, outcome: Outcome) -> None:
    ranks, alone = experiment.ranks, experiment.alone
    differing = experiment.differing_metrics(alone)
    outcome.metrics = [k for k in metrics.shared_keys(ranks[0], alone, settings.ignore_metrics) if k not in differing]
    if unpaired := sorted(ranks[0].metrics.keys() ^ alone.metrics.keys()):
        outcome.notes.append(f"Logged in only one of the two runs, and not compared: {first_few(unpaired)}.")
    if not differing:
        return
    drew_apart = len({trace.validation_draws for trace in (*ranks, alone)}) > 1
    if drew_apart or "validation" in experiment.repeated.private_draws:
        outcome.reasons.append(f"{first_few(differing)}: validation {_RANDOM}")
        return
    if unsteady := [key for key in differing if not metrics.same(key, alone, experiment.repeated, exactly=True)]:
        outcome.notes.append(f"Not repeatable in one process, like a timing, and not compared: {first_few(unsteady)}.")
    differing = [key for key in differing if key not in unsteady]
    split = experiment.split_validation() if differing else None
    if by_size := [key for key in differing if split and metrics.same(key, ranks[0], split)]:
        outcome.notes.append(f"Equal only at the ranks' batch size, on which it depends: {first_few(by_size)}.")
    wrong = [key for key in differing if key not in by_size]
    if wrong and alone.doubts:
        outcome.reasons.append(f"{first_few(wrong)}: {alone.doubts[0]}")
        wrong = []
    outcome.metrics += by_size + wrong
    outcome.findings += [metrics.finding(key, ranks, alone) for key in wrong]


def _look_past_batchnorm(launcher: Launcher, settings: Settings, progress: Progress, outcome: Outcome) -> None:
    beyond = Outcome(settings.ranks)
    plan = Plan(min(settings.steps, 2), validate=False, sync_batchnorm=True)  # a queue shows at the second
    try:
        _judge_gradients(Experiment(launcher, settings, plan, progress), beyond)
    except NotComparable as error:
        beyond.reasons.append(str(error))
    except CouldNotRun:
        beyond.reasons.append("The script failed or timed out with synchronised layers.")
    for finding in beyond.findings:
        outcome.findings.append(replace(finding, message=f"With BatchNorm synchronised: {finding.message}"))
    if beyond.reasons:
        outcome.notes.append(f"A second cause behind BatchNorm cannot be ruled out. {beyond.reasons[0]}")
    elif beyond.gradients_agree:
        outcome.notes.append(f"With BatchNorm synchronised the gradients agree (error {beyond.gradient_error:.1e}).")
