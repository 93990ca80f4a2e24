"""The verdict on printed numbers, with the further replays that prove a relation."""

from fnmatch import fnmatchcase

from lightning_ddp_guard.preflight.compare import printed
from lightning_ddp_guard.preflight.compare.outcome import Outcome
from lightning_ddp_guard.preflight.compare.printed import Relation, Suspect
from lightning_ddp_guard.preflight.experiment import Experiment
from lightning_ddp_guard.preflight.launch.options import ParityOptions


def judge_printed(experiment: Experiment, options: ParityOptions, outcome: Outcome) -> None:
    ranks, told = experiment.ranks, set[object]()
    outcome.printed = len(ranks[0].printed.keys() & experiment.one_process.printed.keys())
    for suspect in printed.suspects(ranks, experiment.one_process):
        if suspect.at.line in told or any(fnmatchcase(suspect.alone.label, glob) for glob in options.ignore_metrics):
            continue
        relation = next((r for r in suspect.relations(len(ranks)) if _holds(r, suspect, experiment)), None)
        if relation and _comes_from_the_model(suspect, experiment):
            told.add(suspect.at.line)
            outcome.findings.append(printed.finding(suspect, relation, len(ranks), ranks[0].job.words.shared_values))


def _holds(relation: Relation, suspect: Suspect, experiment: Experiment) -> bool:
    ranks = len(experiment.ranks)
    if relation == "evaluation share":
        return suspect.equal(suspect.value, suspect.value_in(experiment.with_the_batches_of(0, in_evaluation=True)))
    if relation == "share":
        shares = [suspect.on_ranks.get(r) or suspect.value_in(experiment.with_the_batches_of(r)) for r in range(ranks)]
        return None not in shares and suspect.equal(sum(filter(None, shares)), suspect.alone.value, ranks + 1)
    # A rank's own mean may be half or twice the whole one by chance.
    own = suspect.value_in(experiment.with_the_batches_of(0))
    return own is not None and not suspect.equal(own, suspect.value)


def _comes_from_the_model(suspect: Suspect, experiment: Experiment) -> bool:
    """Unlike a batch size or a rate, which may well follow the number of ranks."""
    other = suspect.value_in(experiment.with_other_weights)
    return other is not None and not suspect.equal(other, suspect.alone.value)
