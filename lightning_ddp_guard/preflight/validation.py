"""The verdict on logged validation values, with the further replays that it takes."""

from lightning_ddp_guard.core.text import first_few
from lightning_ddp_guard.preflight.compare import metrics
from lightning_ddp_guard.preflight.compare.inconclusive import DRAWS_APART
from lightning_ddp_guard.preflight.compare.outcome import Outcome
from lightning_ddp_guard.preflight.experiment import Experiment
from lightning_ddp_guard.preflight.launch.options import ParityOptions


def judge_metrics(experiment: Experiment, options: ParityOptions, outcome: Outcome) -> None:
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
        outcome.reasons.append(f"{first_few(differing)}: validation {DRAWS_APART}")
        return
    _judge_differing(differing, experiment, outcome)


def _judge_differing(differing: list[str], experiment: Experiment, outcome: Outcome) -> None:
    """A value is wrong only if one process repeats it, and the make-up of the batches does not explain it."""
    ranks, one_process = experiment.ranks, experiment.one_process
    if unsteady := [key for key in differing if not metrics.same(key, one_process, experiment.repeated, exactly=True)]:
        outcome.notes.append(f"Not repeatable in one process, like a timing, and not compared: {first_few(unsteady)}.")
    differing = [key for key in differing if key not in unsteady]
    if by_batches := [key for key in differing if _depends_on_batches_alone(key, experiment)]:
        outcome.notes.append(
            f"Equal only with the ranks' batch size and batches, on which it depends: {first_few(by_batches)}."
        )
    wrong = [key for key in differing if key not in by_batches]
    if wrong and one_process.inconclusive_reasons:
        outcome.reasons.append(f"{first_few(wrong)}: {one_process.inconclusive_reasons[0]}")
        wrong = []
    by_order = [key for key in wrong if _depends_on_order(key, experiment, split=False)]
    if by_order and one_process.order_is_guessed:
        outcome.reasons.append(
            f"{first_few(by_order)}: it depends on the order of the validation samples, and their order in one"
            " process cannot be told. Validate without shuffling and random augmentation."
        )
        wrong = [key for key in wrong if key not in by_order]
    outcome.metrics += by_batches + wrong
    outcome.findings += [metrics.finding(key, ranks, one_process, key in by_order) for key in wrong]


def _depends_on_batches_alone(key: str, experiment: Experiment) -> bool:
    """As a batch's maximum does, or a contrastive loss on the gathered batch."""
    for split in (True,) if metrics.is_rank_local(key, experiment.ranks) else (True, False):
        replay = experiment.validated(split, "ranks")
        if replay and metrics.same(key, experiment.ranks[0], replay):
            return not _depends_on_order(key, experiment, split)
    return False


def _depends_on_order(key: str, experiment: Experiment, split: bool) -> bool:
    if metrics.is_rank_local(key, experiment.ranks):
        return False
    forwards, backwards = experiment.validated(split, "ranks"), experiment.validated(split, "backwards")
    return bool(forwards and backwards and key in forwards.metrics and not metrics.same(key, forwards, backwards))
