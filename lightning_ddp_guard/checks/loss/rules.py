from collections.abc import Mapping, Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.line import Line, location
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.core.wording import Wording

FAMILY = "LossGuard"


class GatherWithoutGradient(Rule, family=FAMILY):
    """The loss uses a collective's result, and the gradient stops there.

    A warning when a gather or all-reduce with no backward pass is given a tensor that requires gradients,
    and what it returns reaches the loss. That covers `self.all_gather(x)` and raw `torch.distributed` calls.
    The other ranks' share of the gradient is lost; putting the local part back leaves it N times too small.
    Gathering for logging is fine, and so are keys that were detached or made under `no_grad`.

    The result is recognised among the tensors that the loss's graph has saved, scaled or not. A result that
    passes through further layers first, or into a compiled region, is missed; `ddp-guard parity` finds those.

    Fix: use `lightning_ddp_guard.gather(x)`. If no gradient is meant, gather `x.detach()`.
    """


class UnevenLossWeight(Rule, family=FAMILY):
    """Ranks or micro-batches average over different numbers of targets.

    A warning when the counts differ by 25% or more, on average over the audited steps; a note below that, or
    where the counts are sums of class weights. DDP gives every rank's mean the same weight, so a token on a
    rank with few counts for more. The counts and the weight of one target are read from the loss's graph, so
    it works inside a library's model, and a loss that is reweighted by hand passes. Compiled losses are opaque.

    Fix: return `lightning_ddp_guard.global_mean(summed_loss, target_count)`. Under accumulation, use
    `lightning_ddp_guard.AccumulatedMean`, which averages over all micro-batches of a step too.
    """


class UnevenAccumulation(Rule, family=FAMILY):
    """Ranks run different numbers of backward passes for one step.

    A note, under manual optimization. It is legal when only the last pass is synced, but each rank gets the
    same weight, so a piece counts for less on a rank that has more of them. It is quiet where the loss is seen
    to be divided as the fix says.

    Fix: if every piece should count alike, divide each loss by the mean number of pieces over the ranks.
    """


class DisconnectedLoss(Rule, family=FAMILY):
    """One rank's loss does not reach the model.

    An error, before that backward pass. A fresh `torch.zeros((), requires_grad=True)` for a bad batch runs no
    gradient hook, so the rank skips the all-reduce that the others wait in. It is fine when all ranks do it on
    the same batch, or when the pass is not synced.

    Fix: keep the graph: return `0 * loss`, or `sum(p.sum() for p in self.parameters()) * 0` if the loss is not finite.
    """


class NonFiniteLoss(Rule, family=FAMILY):
    """The loss became NaN or infinite.

    A warning that names the rank and the step where it began, which the all-reduce would hide one step later.
    An error once the weights hold it. Under a gradient scaler, which skips such steps, it is a note unless
    every loss between two audits was bad.

    Fix: look at that rank's batch at that step, and at logs, divisions and masks that can leave no target.
    """


def gather_without_gradient(operation: str, line: Line | None) -> Finding:
    block = "lightning_ddp_guard.gather(x)" + (".sum(0), on x[None]" if operation == "all_reduce" else "")
    return GatherWithoutGradient.finding(
        "warning",
        operation,
        f"{operation} at {line or 'an unknown line'} was given a tensor that requires gradients. Its result"
        " reaches the loss, and has no backward pass.",
        consequence="No rank gets the gradient that the other ranks' losses owe its samples.",
        fix=f"use {block}; if no gradient is meant, pass x.detach()",
        location=location(line),
    )


def uneven_loss_weight(
    severity: Severity, gap: float, counts: Sequence[Sequence[float]], manual: bool, accumulates: bool, words: Wording
) -> Finding:
    across = "Ranks" if not ranks.agree(counts) else "Micro-batches"
    fix = 'make the loss lightning_ddp_guard.global_mean(summed_loss, target_count), with reduction="sum"'
    if manual or accumulates:  # by hand, ranks may run unequal numbers of passes, and a collective in each hangs
        fix = (
            "keep a mean = lightning_ddp_guard.AccumulatedMean(); make each loss mean(summed_loss, target_count), with"
            f' reduction="sum"; and {Wording().rescale_mean if manual else words.rescale_mean}'
        )
    return UnevenLossWeight.finding(
        severity,
        "loss",
        f"{across} average their loss over different numbers of targets; the counts are {gap:.0%} apart.",
        ranks=ranks.evidence([", ".join(f"{count:,.6g}" for count in own) + " targets" for own in counts]),
        consequence="A target weighs more where there are few, so the gradient is not the global batch's.",
        fix=fix,
    )


def uneven_accumulation(passes: Sequence[int]) -> Finding:
    return UnevenAccumulation.finding(
        "info",
        "backward passes",
        f"For one optimizer step the ranks ran from {min(passes)} to {max(passes)} backward passes.",
        ranks=ranks.evidence([plural(count, "pass") for count in passes]),
        consequence="Every rank gets the same weight, however many pieces it accumulated.",
        fix="if every piece should count alike, divide each loss by the mean number of pieces over the ranks",
    )


def disconnected_loss(lines: Mapping[int, str], cut: Sequence[int], batch: int) -> Finding:
    return DisconnectedLoss.finding(
        "error",
        "loss",
        f"On {ranks.named(cut)}, the loss of batch {batch} does not depend on any parameter.",
        ranks=ranks.evidence(lines),
        consequence="Its backward pass would skip the all-reduce that the other ranks wait in.",
        fix="to skip a batch, keep the graph: return 0 * loss, or 0 * sum(p.sum() for p in self.parameters())",
        explains=("collective-mismatch", "stalled-rank"),
    )


def non_finite_loss(severity: Severity, firsts: Sequence[tuple[int, int, int] | None]) -> Finding:
    """`firsts` holds the step, epoch and batch at which it began on each rank."""
    step, epoch, batch = earliest = min(first for first in firsts if first)
    origin = [rank for rank, first in enumerate(firsts) if first == earliest]
    harm = {
        "error": "The weights now hold it, and nothing more will be learnt.",
        "warning": "The weights are still finite.",
        "info": "The gradient scaler skipped that step.",
    }
    return NonFiniteLoss.finding(
        severity,
        "loss",
        f"The loss was first NaN or infinite on {ranks.named(origin)}, at step {step} (epoch {epoch}, batch {batch}).",
        ranks=ranks.evidence([f"from step {first[0]}" if first else "finite" for first in firsts]),
        consequence=harm[severity],
        fix="look at that rank's batch, and at logs, divisions and masks that can leave no target",
        stage="fit",
        epoch=epoch,
        step=step,
    )
