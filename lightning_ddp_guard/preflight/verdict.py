"""The whole check: what to run next, and what the results allow us to say."""

import tempfile
from dataclasses import replace
from pathlib import Path

from lightning_ddp_guard.core.text import first_few
from lightning_ddp_guard.preflight.compare import metrics
from lightning_ddp_guard.preflight.compare.causes import Diagnosis
from lightning_ddp_guard.preflight.compare.inconclusive import reasons_against_match, reasons_against_mismatch
from lightning_ddp_guard.preflight.compare.outcome import Outcome
from lightning_ddp_guard.preflight.compare.runs import ComparedRuns
from lightning_ddp_guard.preflight.experiment import Experiment, Progress
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun, ScriptFailed
from lightning_ddp_guard.preflight.launch.launcher import Launcher
from lightning_ddp_guard.preflight.launch.options import ParityOptions, UserScript
from lightning_ddp_guard.preflight.record.records import NotComparable, RunSpec

_LARGEST_ERROR = 1e30  # JSON has no infinity
_RANDOM = (
    "draws random numbers other than dropout, and they are not the same on the ranks and in one process. Draw"
    " them in the dataset, or switch them off for this check."
)


def check(script: UserScript, options: ParityOptions, progress: Progress) -> Outcome:
    outcome = Outcome(options.ranks)
    with tempfile.TemporaryDirectory(prefix="ddp-guard-parity-", ignore_cleanup_errors=True) as folder:
        launcher = Launcher(script, options, Path(folder))
        try:
            experiment = _first_experiment(launcher, options, progress, outcome)
            outcome.notes += experiment.ranks[0].notes + experiment.compared.precision_notes()
            if options.accept_batchnorm:
                outcome.notes.append("BatchNorm was compared as if it were synchronised.")
            is_batchnorm = _judge_gradients(experiment, outcome)
            _judge_metrics(experiment, options, outcome)
            if is_batchnorm:
                _look_past_batchnorm(
                    launcher, replace(options, keep_precision=experiment.keeps_precision), progress, outcome
                )
        except NotComparable as error:
            outcome.reasons.append(str(error))
    return outcome


def _first_experiment(launcher: Launcher, options: ParityOptions, progress: Progress, outcome: Outcome) -> Experiment:
    """A script may count on its precision, as when it casts an input to 16 bits for autocast to accept."""
    run = RunSpec(options.steps, sync_batchnorm=options.accept_batchnorm, keep_precision=options.keep_precision)
    try:
        return Experiment(launcher, options, run, progress)
    except ScriptFailed as error:
        if not error.failure.precision_was_changed:
            raise
        note = f"In float32 the script {error.failure.summary}, so it runs in its own precision."
    progress(note)
    outcome.notes.append(note)
    return Experiment(launcher, options, replace(run, keep_precision=True), progress)


def _diagnose(runs: ComparedRuns) -> Diagnosis | None:
    return Diagnosis(runs) if runs.gradients_differ else None


def _judge_gradients(experiment: Experiment, outcome: Outcome) -> bool:
    """Returns whether the cause is an unsynchronised BatchNorm."""
    runs = experiment.compared
    if not runs.comparisons:
        raise NotComparable("Every gradient is zero or not finite. Use more steps, or a model that trains.")

    diagnosis = _diagnose(runs)
    # A BatchNorm that turns equal input into other output is proof, whatever else goes on in the step.
    is_batchnorm = diagnosis is not None and diagnosis.is_batchnorm
    reasons = []
    if diagnosis and not is_batchnorm:
        drew_apart = len({record.steps[diagnosis.index].draws for record in (*runs.ranks, runs.one_process)}) > 1
        if drew_apart or "training" in experiment.repeated.unshared_draws:
            reasons.append(f"The training step {_RANDOM}")
        else:
            runs = runs.allowing_for_noise(experiment.repeated)
            diagnosis = _diagnose(runs)
            is_batchnorm = diagnosis is not None and diagnosis.is_batchnorm
            reasons += reasons_against_mismatch(diagnosis) if diagnosis else reasons_against_match(runs)
    worst = max(runs.comparisons.values(), key=lambda comparison: comparison.error)
    outcome.steps, outcome.tolerance = len(runs.comparisons), min(worst.allowed, _LARGEST_ERROR)
    outcome.gradient_error = min(worst.error, _LARGEST_ERROR)
    if reasons:
        outcome.reasons.append(reasons[0])
    elif diagnosis:
        outcome.findings.append(diagnosis.finding())
    elif runs.ranks_got_the_same_samples():
        outcome.reasons.append("All ranks train on the same samples, which hides most faults. Shard the data.")
    else:
        outcome.gradients_agree = True
    return is_batchnorm and not reasons


def _judge_metrics(experiment: Experiment, options: ParityOptions, outcome: Outcome) -> None:
    ranks, one_process = experiment.ranks, experiment.one_process
    differing = experiment.differing_metrics(one_process)
    outcome.metrics = [
        k for k in metrics.shared_keys(ranks[0], one_process, options.ignore_metrics) if k not in differing
    ]
    if unpaired := sorted(ranks[0].metrics.keys() ^ one_process.metrics.keys()):
        outcome.notes.append(f"Logged in only one of the two runs, and not compared: {first_few(unpaired)}.")
    if not differing:
        return
    drew_apart = len({record.validation_draws for record in (*ranks, one_process)}) > 1
    if drew_apart or "validation" in experiment.repeated.unshared_draws:
        outcome.reasons.append(f"{first_few(differing)}: validation {_RANDOM}")
        return
    _judge_differing_metrics(differing, experiment, outcome)


def _judge_differing_metrics(differing: list[str], experiment: Experiment, outcome: Outcome) -> None:
    """A value is wrong only if one process repeats it, and the batch size does not explain it."""
    ranks, one_process = experiment.ranks, experiment.one_process
    if unsteady := [key for key in differing if not metrics.same(key, one_process, experiment.repeated, exactly=True)]:
        outcome.notes.append(f"Not repeatable in one process, like a timing, and not compared: {first_few(unsteady)}.")
    differing = [key for key in differing if key not in unsteady]
    split = experiment.split_validation() if differing else None
    if by_size := [key for key in differing if split and metrics.same(key, ranks[0], split)]:
        outcome.notes.append(f"Equal only at the ranks' batch size, on which it depends: {first_few(by_size)}.")
    wrong = [key for key in differing if key not in by_size]
    if wrong and one_process.inconclusive_reasons:
        outcome.reasons.append(f"{first_few(wrong)}: {one_process.inconclusive_reasons[0]}")
        wrong = []
    outcome.metrics += by_size + wrong
    outcome.findings += [metrics.finding(key, ranks, one_process) for key in wrong]


def _look_past_batchnorm(launcher: Launcher, options: ParityOptions, progress: Progress, outcome: Outcome) -> None:
    beyond = Outcome(options.ranks)
    steps = min(options.steps, 2)  # a queue shows at the second
    run = RunSpec(steps, validate=False, sync_batchnorm=True, keep_precision=options.keep_precision)
    try:
        _judge_gradients(Experiment(launcher, options, run, progress), beyond)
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
