"""Parity: what to run next, and what the results allow us to say."""

from dataclasses import replace

from lightning_ddp_guard.preflight.compare import peers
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
from lightning_ddp_guard.preflight.launch.launcher import Launcher, launching
from lightning_ddp_guard.preflight.launch.options import ParityOptions, UserScript
from lightning_ddp_guard.preflight.printing import judge_printed
from lightning_ddp_guard.preflight.record.records import NotComparable, RunSpec
from lightning_ddp_guard.preflight.validation import judge_metrics

_LARGEST_ERROR = 1e30  # JSON has no infinity


def check(script: UserScript, options: ParityOptions, progress: Progress) -> Outcome:
    run = RunSpec(options.steps, sync_batchnorm=options.accept_batchnorm, keep_precision=options.keep_precision)
    with launching(script, options) as launcher:
        return compare(launcher, options, run, progress)


def compare(launcher: Launcher, options: ParityOptions, run: RunSpec, progress: Progress) -> Outcome:
    outcome = Outcome(options.ranks)
    try:
        experiment = _with_shared_draws(_first_experiment(launcher, options, run, progress, outcome))
        outcome.ranks = launcher.ranks
        if _peers_differ(experiment, outcome):
            return outcome
        outcome.notes += experiment.ranks[0].notes + experiment.compared.precision_notes()
        if options.accept_batchnorm:
            outcome.notes.append("BatchNorm was compared as if it were synchronised.")
        is_batchnorm = _judge_gradients(experiment, outcome)
        judge_metrics(experiment, options, outcome)
        judge_printed(experiment, options, outcome)
        if is_batchnorm and not run.sync_batchnorm:
            _look_past_batchnorm(experiment, outcome)
    except NotComparable as error:
        outcome.ranks = launcher.ranks
        outcome.reasons.append(str(error))
    return outcome


def _peers_differ(experiment: Experiment, outcome: Outcome) -> bool:
    """One process is given the first peer's batch, which stands for all only where the model uses no other."""
    if not experiment.compared.gradients_differ:
        return False
    outcome.findings += peers.findings(experiment.peers)
    if not outcome.findings and not peers.loaded_alike(experiment.peers):
        raise NotComparable("Tensor-parallel peers each load a part of the batch. Let them load the same samples.")
    return bool(outcome.findings)


def _first_experiment(
    launcher: Launcher, options: ParityOptions, run: RunSpec, progress: Progress, outcome: Outcome
) -> Experiment:
    """A script may count on its precision, as when it casts an input to 16 bits for autocast to accept."""
    try:
        return Experiment(launcher, options, run, progress)
    except ScriptFailed as error:
        if error.failure.was_cut and run.cuts_loaders:
            return _first_experiment(launcher, options, replace(run, cuts_loaders=False), progress, outcome)
        if not error.failure.precision_was_changed:
            raise
        note = f"In float32 the script {error.failure.summary}, so it runs in its own precision."
    progress(note)
    outcome.notes.append(note)
    return Experiment(launcher, options, replace(run, keep_precision=True), progress)


def _with_shared_draws(experiment: Experiment) -> Experiment:
    """Where each rank draws once for its whole batch, they must all draw the same to be compared."""
    if experiment.compared.gradients_differ and (sites := experiment.one_process.unjoined_draws):
        return experiment.again(shared_draws=frozenset(sites))
    return experiment


def _may_pair_other_draws(experiment: Experiment, diagnosis: Diagnosis) -> bool:
    """A step that stacks or sorts its samples pairs them with other draws in one process, unless all are equal."""
    return bool(experiment.one_process.joined_draws) and not experiment.asked.uniform_draws and not diagnosis.is_exact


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
        if drew_apart or runs.one_process.unjoined_draws or "training" in experiment.repeated.unshared_draws:
            reasons.append(f"The training step {DRAWS_APART}")
        else:
            runs = runs.allowing_for_noise(experiment.repeated)
            diagnosis = _diagnose(runs)
            is_batchnorm = diagnosis is not None and diagnosis.is_batchnorm
            reasons += reasons_against_mismatch(diagnosis) if diagnosis else reasons_against_match(runs)
            if diagnosis and not reasons and _may_pair_other_draws(experiment, diagnosis):
                outcome.notes.append("All samples were given the same random draws, in case the step reorders them.")
                uniform = experiment.again(uniform_draws=runs.one_process.joined_draws, validate=False)
                return _judge_gradients(uniform, outcome)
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
        if experiment.ranks[0].job.words.is_sharded:  # hooks on shards do not run
            beyond.reasons.append("A sharded model cannot be compared with smaller gradients.")
        elif not experiment.asked.shrink_gradients:
            is_batchnorm = _judge_gradients(experiment.again(validate=False, shrink_gradients=True), beyond)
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


def _look_past_batchnorm(experiment: Experiment, outcome: Outcome) -> None:
    beyond = Outcome(outcome.ranks)
    steps = min(experiment.asked.steps, 2)  # a queue shows at the second
    try:
        _judge_gradients(experiment.again(steps=steps, validate=False, sync_batchnorm=True), beyond)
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
