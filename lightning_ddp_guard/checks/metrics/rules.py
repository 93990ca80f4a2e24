import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line, location
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import plural, words_of
from lightning_ddp_guard.core.wording import Wording

FAMILY = "MetricSyncGuard"
NOTICEABLE_SKEW = 0.001
NOTICEABLE_PADDING = 0.01

_SCORES = words_of(
    "f1 fbeta fscore f1score auroc auc auprc aupr roc ap map precision recall specificity sensitivity iou miou jaccard"
    " dice mcc kappa bleu fid kid r2 rmse pearson spearman corr correlation median std perplexity ppl eer ece wer cer"
)
_SYNC_A_NUMBER = {
    "step": "pass sync_dist=True to self.log",
    "epoch": 'pass sync_dist=True if this is a mean over the rank\'s own samples; add reduce_fx="sum" if it is a count,'
    " or a sum over the size of the whole dataset; for any other score, log a torchmetrics object",
}
_LOG_EVERYWHERE = "log it on every rank; where a rank has no value, log 0.0 with batch_size=0"
_SYNC = {
    "object": "make the torchmetrics object with sync_on_compute=True; sync_dist has no effect on it",
    "rank_zero_only": "drop rank_zero_only=True, which switches sync_dist off, and log it synced on every rank",
    "own group": "drop sync_dist_group, so that it is reduced over all ranks",
    "synced": "it is synced when it is logged, so find what changes it afterwards: a write to callback_metrics, or a"
    " metric's own process_group or dist_sync_fn",
    "by hand": "step the scheduler with a value that all ranks share, such as self.all_gather(value).mean()",
}


class UnsyncedMetric(Rule, family=FAMILY, repairable=True, needs_trainer=True, folds=True):
    """An epoch-level value differs between ranks.

    A warning: the logger gets rank 0's share of the data. Values that agree, `rank_zero_only=True` and
    step-level progress values are fine. A value that the code reads from a clock or a memory counter is a note; so
    is one that is named like those, if the code shows nothing of the model or its data in it. The sanity check's
    values are not judged. Many such keys are one finding, which lists them.

    Fix: for a mean, a sum, a minimum or a maximum, pass `sync_dist=True`. A score such as F1 or AUROC cannot
    be averaged, so log a torchmetrics object. A local sum over the global size needs `reduce_fx="sum"` too.

    The repair combines the ranks' values, weighted by their batch sizes, and computes logged torchmetrics
    objects over all ranks. A number that is logged once at the end of the epoch could be any score, so it is
    averaged only where the code takes the plain mean of a list that the steps fill, with equal weights unless
    `batch_size` is given. A number that is named like a score is left alone.
    """


class UnsyncedMonitor(Rule, family=FAMILY, repairable=True, needs_trainer=True, folds=True):
    """A checkpoint, early stop or plateau scheduler acts on a rank-local value.

    An error. `ReduceLROnPlateau` then splits the ranks' learning rates, and with them the weights; `ModelCheckpoint`
    saves only when every rank improves; `EarlyStopping` stops when any rank wants to.

    Fix: sync the monitored value, as for `unsynced-metric`. The repair does so before the monitor reads it,
    except for a scheduler that you step yourself.
    """


class MismatchedLogKeys(Rule, family=FAMILY, needs_trainer=True):
    """Ranks log different synced keys, or log them in another order.

    An error. Reductions pair by position, not by name, so keys in another order blend silently, and one key
    more hangs the job. Epoch-level keys are compared before they are reduced; step-level keys after an
    audited batch.

    Fix: log every synced key on every rank, in one order. For a key that a rank may have no value for, log
    0 with `batch_size=0`, or use a torchmetrics object. For a value that rank 0 alone has, pass
    `rank_zero_only=True` in place of `sync_dist`.
    """


class BiasedMetricMean(Rule, family=FAMILY, repairable=True, needs_trainer=True, folds=True):
    """Lightning's rounded sample count skews a synced mean.

    A warning, or a note under 0.1%. Lightning averages the ranks' sample counts as integers, so when the total
    does not divide by the number of ranks the mean is too large: a constant 1 is logged as 1.25 for 2 + 3 samples.

    Fix: log a `torchmetrics.MeanMetric`, updated with `weight=batch_size`. The repair logs the exact mean.
    """


class PaddedEvaluation(Rule, family=FAMILY, repairable=True, needs_trainer=True):
    """Evaluation scores some samples twice.

    A warning, or a note under 1% outside `test`. `DistributedSampler` repeats samples until the set divides
    by the number of ranks, and they count towards every metric.

    Fix: run the final evaluation on one device, or use the repair. It drops the padding, and reduces logged
    values by name, so a rank may have one batch fewer or none. Where the evaluation's own code has collectives
    that uneven batches could hang, it declines and the finding stands.
    """


class DoubleSyncedMetric(Rule, family=FAMILY, needs_trainer=True, folds=True):
    """A value that is already global is summed over the ranks again.

    A warning when a key is logged with `sync_dist=True` and `reduce_fx="sum"`, and the code makes its value of
    nothing but the result of a collective: a torchmetrics `compute()`, a gather or an all-reduce that was seen to
    run. It is then N times too large. Local counts that happen to be equal are fine, and so is a mean of equal values.
    The value is followed through the assignments and helper methods of the class that logs it. Also when the sum
    runs over tensor-parallel peers, which hold the same value.

    Fix: drop `sync_dist=True` for that key, or give it the data-parallel group as `sync_dist_group`.
    """


class UngatheredObjects(Rule, family=FAMILY, needs_trainer=True):
    """A gather hands back strings or other objects unchanged.

    A warning when `self.all_gather` is given strings, other objects or dict keys that differ between ranks. It
    gathers tensors, arrays and numbers alone, so captions, ids and file names still cover one rank's part, or stand
    beside the scores of all. The first 3 calls from each line are looked at. A note when `trainer.predict` returns
    each rank's own part, and no hook has gathered or written it.

    Fix: `torch.distributed.all_gather_object(parts := [None] * self.trainer.world_size, objects)`, and join
    the parts. For `predict`, do that with its result, or use a `BasePredictionWriter`.
    """


class UnresetMetric(Rule, family=FAMILY, needs_trainer=True, folds=True):
    """A torchmetrics object carries state from one evaluation into the next.

    A warning when an object that is updated in evaluation steps, and then computed, began with earlier updates
    in it, the sanity check's too. Lightning resets only objects that are passed to `self.log` themselves. An
    object that is only called for its batch value is fine, and so is a best-so-far tracker.

    Fix: call `reset()` after `compute()`, or log the object.
    """


def is_score(name: str) -> bool:
    """Whether the mean of the ranks' values would not be the value."""
    words = words_of(name)
    return bool(words & _SCORES) and "loss" not in words


def differ(values: Sequence[float]) -> bool:
    first = values[0]
    return not all(math.isclose(v, first, rel_tol=1e-5, abs_tol=1e-9) or (v != v and first != first) for v in values)


def how_to_sync(name: str, source: str) -> str:
    """`source` says what was logged, where, or how."""
    if source in _SYNC_A_NUMBER and is_score(name):
        return "update a torchmetrics object in the step and log that; an average of the ranks' scores is not the score"
    return (_SYNC | _SYNC_A_NUMBER)[source]


def _shown(values: Sequence[float | None]) -> dict[str, str]:
    return ranks.evidence(["not logged" if value is None else f"{value:.6g}" for value in values])


def unsynced_metric(name: str, values: Sequence[float], source: str, is_meter: bool) -> Finding:
    return UnsyncedMetric.finding(
        "info" if is_meter else "warning",
        name,
        "This epoch-level value differs between ranks.",
        ranks=_shown(values),
        consequence=f"The logger and the progress bar show rank 0's value, from 1 in {len(values)} of the samples.",
        fix=how_to_sync(name, source),
    )


def unsynced_monitor(name: str, kind: str, values: Sequence[float | None], source: str) -> Finding:
    actor, harm = {
        "plateau": (
            "ReduceLROnPlateau",
            "Ranks will lower their learning rates at different times, and their weights will part.",
        ),
        "checkpoint": (
            "ModelCheckpoint",
            "It saves only when every rank improves, so the best model can be lost.",
        ),
        "early stop": ("EarlyStopping", "Training stops as soon as any one rank's share stops improving."),
    }[kind]
    return UnsyncedMonitor.finding(
        "error",
        name,
        f"{actor} acts on a value that differs between ranks.",
        ranks=_shown(values),
        consequence=harm,
        fix=_LOG_EVERYWHERE if None in values and source != "rank_zero_only" else how_to_sync(name, source),
        explains=("diverged-optimizer", "diverged-weights") if kind == "plateau" else (),
    )


def mismatched_keys(keys: Sequence[Sequence[str]], reduced: bool, lines: Mapping[str, Line | None]) -> Finding:
    place = next(index for index, column in enumerate(zip_longest(*keys)) if not ranks.agree(column))
    at_place = [own[place] if place < len(own) else "" for own in keys]
    unshared = [name for own in keys for name in own[place:] if not all(name in other for other in keys)]
    odd = next(name for name in (*unshared, *reversed(ranks.groups(at_place))) if name)
    same_set, having = ranks.agree(sorted(own) for own in keys), [rank for rank, own in enumerate(keys) if odd in own]
    fix = "call self.log for every synced key on every rank; where a rank has no value, log 0.0 with batch_size=0"
    if having == [0]:
        fix += "; if it is rank 0's alone, pass rank_zero_only=True in place of sync_dist"
    blend = "were blended" if reduced else "would be blended"
    return MismatchedLogKeys.finding(
        "error",
        odd,
        f"The ranks log their synced keys in different orders, from key {place + 1} on."
        if same_set
        else f"The ranks do not log the same synced keys: self.log syncs this one on {ranks.named(having)} alone.",
        ranks=ranks.evidence([", ".join(own[place : place + 3]) or "no more keys" for own in keys]),
        consequence=f"Reductions pair by position: different keys {blend}, and an unpaired one hangs the job.",
        fix="log the keys in one order on every rank; sort any dict or set that they come from" if same_set else fix,
        location=location(lines.get(odd)),
        explains=("collective-mismatch", "stalled-rank"),
    )


def keys_changed(new: Sequence[int], as_ever: Sequence[int]) -> Finding:
    return MismatchedLogKeys.finding(
        "error",
        "logged keys",
        f"In this epoch the synced keys of {ranks.named(new)} are not those of earlier epochs, and the others' are.",
        ranks=ranks.evidence(dict.fromkeys(new, "has other keys") | dict.fromkeys(as_ever, "has the usual ones")),
        consequence="Reductions pair by position: different keys would be blended, and an unpaired one hangs the job.",
        fix="log every synced key on every rank; where a rank has no value, log 0.0 with batch_size=0",
        explains=("collective-mismatch", "stalled-rank"),
    )


def biased_mean(name: str, logged: float, exact: float, counts: Sequence[float]) -> Finding:
    skew = abs(logged / exact - 1)
    return BiasedMetricMean.finding(
        "warning" if skew >= NOTICEABLE_SKEW else "info",
        name,
        f"Lightning logged {logged:.6g} for a mean that is {exact:.6g}, because it rounds down the ranks' average"
        " sample count.",
        ranks=ranks.evidence([plural(count, "sample") for count in counts]),
        consequence=f"The value is off by {skew:.2%}.",
        fix=f"log a torchmetrics.MeanMetric, updated with weight=batch_size{BiasedMetricMean.or_repair()}",
    )


def padded_evaluation(subject: str, size: int, counts: Sequence[int], testing: bool, declined: bool) -> Finding:
    extra = sum(counts) - size
    repair = "; the repair declined" if declined else PaddedEvaluation.or_repair()
    return PaddedEvaluation.finding(
        "warning" if testing or extra / size >= NOTICEABLE_PADDING else "info",
        subject,
        f"The ranks scored {sum(counts):,} samples of a set of {size:,}: the sampler repeats {extra:,} as padding.",
        ranks=ranks.evidence([plural(count, "sample") for count in counts]),
        consequence=f"Metrics can be off by up to {extra / size:.2%}, and change with the number of ranks.",
        fix=f"evaluate on one device, or on a number of ranks that divides {size:,}{repair}",
    )


def double_synced(name: str, world: int, made_at: Line, logged_at: Line | None) -> Finding:
    return DoubleSyncedMetric.finding(
        "warning",
        name,
        f"This value covers all ranks already, from the collective at {made_at}, and sync_dist sums it again.",
        consequence=f"It is logged {world} times too large.",
        fix="drop sync_dist=True from this self.log call",
        location=location(logged_at),
    )


def summed_over_peers(name: str, peers: int, words: Wording) -> Finding:
    group = f"pass sync_dist_group={words.data_group}{'.get_group()' * words.data_group.endswith(']')} to"
    return DoubleSyncedMetric.finding(
        "warning",
        name,
        "Tensor-parallel peers have the same samples and the same value, and sync_dist adds up theirs too.",
        consequence=f"It is logged {peers} times too large.",
        fix=f"{group if words.data_group else 'drop sync_dist=True from'} this self.log call",
    )


def ungathered_objects(line: Line, kind: str, counts: Sequence[int]) -> Finding:
    return UngatheredObjects.finding(
        "warning",
        f"all_gather in {line.function}",
        f"all_gather gathers tensors and numbers alone. It handed back the {kind} that it was given unchanged.",
        ranks=ranks.evidence([f"still has its own {count:,}" for count in counts]),
        consequence=f"Whatever is made of them covers 1 in {len(counts)} of the samples, or pairs with the wrong ones.",
        fix="call torch.distributed.all_gather_object(parts := [None] * self.trainer.world_size, objects), and join"
        " the parts",
        location=location(line),
    )


def one_ranks_predictions(world: int) -> Finding:
    return UngatheredObjects.finding(
        "info",
        "predict",
        f"trainer.predict returns each rank's own predictions: 1 in {world} of them, and not in the dataset's order.",
        fix="join them with torch.distributed.all_gather_object, or write each rank's with a BasePredictionWriter",
    )


def unreset_metric(name: str, updates: int) -> Finding:
    return UnresetMetric.finding(
        "warning",
        name,
        f"This torchmetrics object began the evaluation with {plural(updates, 'earlier update')} in its state.",
        consequence="Its value mixes this evaluation with earlier ones, and lags behind the model.",
        fix="call its reset() after compute(), or pass the object itself to self.log",
    )
