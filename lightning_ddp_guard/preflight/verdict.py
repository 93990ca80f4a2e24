"""The whole check: what to run next, and what the results allow us to say."""

import tempfile
from dataclasses import replace
from pathlib import Path

from lightning_ddp_guard.preflight.compare.causes import Diagnosis
from lightning_ddp_guard.preflight.compare.inconclusive import (
    DRAWS_APART,
    reasons_against_match,
    reasons_against_mismatch,
)
from lightning_ddp_guard.preflight.compare.outcome import Outcome
from lightning_ddp_guard.preflight.compare.runs import ComparedRuns
from lightning_ddp_guard.preflight.experiment import Experiment, Progress
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun, ScriptFailed
from lightning_ddp_guard.preflight.launch.launcher import Launcher
from lightning_ddp_guard.preflight.launch.options import ParityOptions, UserScript
from lightning_ddp_guard.preflight.record.records import NotComparable, RunSpec
from lightning_ddp_guard.preflight.validation import judge_metrics

_LARGEST_ERROR = 1e30  # JSON has no infinity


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
            judge_metrics(experiment, options, outcome)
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
            reasons.append(f"The training step {DRAWS_APART}")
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
    elif runs.agree_only_at_the_optimizer:
        return _look_past_clipping(experiment, outcome)
    else:
        outcome.gradients_agree = True
    return is_batchnorm and not reasons


def _look_past_clipping(experiment: Experiment, outcome: Outcome) -> bool:
    """The job may put its gradients right by hand. But clipping hides a factor only for as long as it acts."""
    beyond, is_batchnorm = Outcome(outcome.ranks), False
    try:
        if unclipped := experiment.past_clipping():
            is_batchnorm = _judge_gradients(unclipped, beyond)
    except (NotComparable, CouldNotRun):
        beyond.reasons.append("The script cannot be compared with smaller gradients.")
    if beyond.findings:
        outcome.gradient_error, outcome.tolerance = beyond.gradient_error, beyond.tolerance
        outcome.findings += [replace(f, message=f"Once clipping stops acting: {f.message}") for f in beyond.findings]
    elif beyond.reasons:
        outcome.notes.append(
            f"The gradients differ before the optimizer gets them, and clipping may hide a fault. {beyond.reasons[0]}"
        )
    outcome.gradients_agree = not beyond.findings
    return is_batchnorm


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
