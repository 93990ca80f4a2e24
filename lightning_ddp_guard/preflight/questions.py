"""`ddp-guard check`: its three questions, each answered whatever becomes of the others."""

from dataclasses import replace

from lightning_ddp_guard.core import options as guard_options
from lightning_ddp_guard.preflight import resuming, verdict
from lightning_ddp_guard.preflight.compare.answers import Answers
from lightning_ddp_guard.preflight.compare.outcome import Outcome
from lightning_ddp_guard.preflight.experiment import Progress
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun, ScriptFailed
from lightning_ddp_guard.preflight.launch.launcher import Launcher, launching
from lightning_ddp_guard.preflight.launch.options import CheckOptions, ParityOptions, UserScript
from lightning_ddp_guard.preflight.record.records import RunSpec
from lightning_ddp_guard.preflight.record.rehearsals import Rehearsal
from lightning_ddp_guard.preflight.runtime import Runtime


def ask_all(script: UserScript, options: ParityOptions, asked: CheckOptions, progress: Progress) -> Answers:
    with launching(script, options) as launcher:
        rehearsal = Rehearsal(asked.given, asked.reference, options.keep_precision)
        runtime = Runtime(launcher, rehearsal, progress)
        world_size = asked.world_size or runtime.first.declared_ranks or launcher.ranks
        rules, failure = runtime.answer(world_size), ""
        if runtime.failed and runtime.failed.failure:
            error = ScriptFailed(f"on rank {runtime.failed.rank}", runtime.failed.failure)
            if not runtime.first.steps and not any(finding.at_least("warning") for finding in rules.findings):
                raise error
            failure = str(error)
        if not (asked.world_size or runtime.first.declared_ranks):
            rules.notes.append(
                f"Batch sizes and learning rates were judged for {launcher.ranks} ranks. For more, pass --world-size."
            )
        parity = _parity(launcher, options, runtime, asked.may_shorten and runtime.first.is_slow, progress)
        resume = resuming.ask(launcher, runtime.rehearsal, runtime.ranks, progress)
    chosen = guard_options.resolve(asked.given, {"fail_on": "warning"})
    ignored = tuple(dict.fromkeys((*chosen.ignore, *runtime.first.ignored)))
    guard_options.MATCHED.update(runtime.first.matched)
    return Answers(launcher.ranks, world_size, replace(chosen, ignore=ignored), rules, parity, resume, failure)


def _parity(
    launcher: Launcher, options: ParityOptions, runtime: Runtime, shortens: bool, progress: Progress
) -> Outcome:
    """Local BatchNorm is the runtime rule's to judge, at the real job's batch size."""
    broke, rehearsal = runtime.hung or bool(runtime.failed), runtime.rehearsal
    steps = min(options.steps, runtime.first.steps - 1) if broke else options.steps
    if steps < 1:
        return Outcome(launcher.ranks, reasons=["The job does not get past its first steps."])
    run = RunSpec(
        steps,
        validate=not broke,
        sync_batchnorm=True,
        keep_precision=rehearsal.keep_precision,
        cuts_loaders=rehearsal.cuts_loaders,
    )
    if shortens:  # a queue shows at the second step
        run = replace(run, steps=min(steps, 2), validation_batches=2)
    try:
        return verdict.compare(launcher, options, run, progress)
    except CouldNotRun as error:
        progress(str(error))
        return Outcome(launcher.ranks, reasons=[f"When it was recorded, {str(error).splitlines()[0]}"])
