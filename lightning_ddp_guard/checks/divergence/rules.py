from collections.abc import Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.line import Line, location
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.core.wording import Wording

FAMILY = "DivergenceGuard"


class DivergedWeights(Rule, family=FAMILY):
    """Parameters differ between ranks.

    An error when any parameter, frozen ones too, differs by even one bit. Healthy ranks are equal to the
    bit, and DDP never compares or copies weights after the start. Each rank then trains its own model on
    gradients averaged with other models, and the checkpoint holds rank 0's alone.

    Weights are compared at every audit, before every checkpoint, and before a later `fit`, `validate` or
    `test` copies rank 0's over the evidence. That last case is a note when rank 0's own were set in
    between, as for a new head or a loaded checkpoint.
    The finding names the tensors, the odd ranks by majority, the size of the gap, and the last step known
    equal. Tensors that DDP is told to ignore, and local SGD, are left out.

    On a device mesh each shard is compared with its own replicas, from before the first step on. Between
    tensor-parallel peers on GPUs it is a warning, since each works out its own gradient and kernels may round apart.

    Fix: find the code that writes to the parameter from rank-local data, or on some ranks only. Give it the
    same input everywhere (`lightning_ddp_guard.gather`), or broadcast the result. If no code does, suspect
    the odd rank's hardware.
    """


class UnsyncedGradients(Rule, family=FAMILY, repairable=True):
    """An optimizer step used gradients that differ between ranks.

    An error once the tensors that were stepped differ too. DDP averages the gradients of the parameters
    that required them when it wrapped the model, which is before `configure_optimizers`. It misses a
    backbone that is unfrozen later (stock `BackboneFinetuning`), a plain tensor in the optimizer, a module
    that a callback trains, `loss.backward()` in place of `self.manual_backward(loss)`, and steps outside
    `training_step` whose forward pass goes around the wrapper. After a pass that was synced, the cause may be
    `static_graph`, a communication hook, code that changes gradients, or the link itself. In a plain loop it is
    mostly `no_sync` around the last pass, a call of `.module`, or a model that was never wrapped or prepared.
    On a mesh it is a layer that no call of `fully_shard` covers, or a mesh that lacks a data-parallel dimension.

    Fix: the finding gives the one for what the job was seen to do. Make every trained tensor a parameter that
    requires gradients when `fit` starts; to hold a part still, keep it out of the optimizer or give it a learning
    rate of 0.

    The repair copies rank 0's values of such tensors once, and averages their gradients after each synced
    backward pass, so before clipping; a callback's own optimizer gets them averaged just before its step.
    It leaves alone a plain `loss.backward()`, and tensors that `ignore` names under this rule or `diverged-weights`.
    It declines unless every rank holds the whole model.
    """


class UntrainedParameters(Rule, family=FAMILY):
    """The optimizer holds tensors that the model no longer uses.

    An error. `fully_shard`, `parallelize_module`, `to_empty`, `load_state_dict(assign=True)` and a new head all
    replace parameters, and an optimizer that was made earlier keeps the old ones. It fires when an audited step finds
    both: tensors in an optimizer that are outside the model and have no gradient, and parameters of the model that have
    one, are in no optimizer and do not move. A frozen part, a probe and copies in full precision are fine.

    Fix: make the optimizer last, from `model.parameters()` as they are then.
    """


class DivergedOptimizer(Rule, family=FAMILY):
    """Learning rates, settings, step counts or state of an optimizer differ.

    An error. Ranks apply the same gradient in different ways, so their weights part. Usual causes are a
    scheduler fed with a rank-local value, a step that one rank skips, and hyperparameters drawn on each rank.

    Settings and step counts are compared at every audit. State tensors are compared once weights differ,
    so sharded state, which leaves them equal, is fine.

    Fix: take every decision about the optimizer from values that all ranks share.
    """


class MismatchedConfig(Rule, family=FAMILY):
    """Ranks were not set up alike.

    An error when the names, order, shapes or dtypes of parameters or buffers differ, or a Trainer setting
    that shapes the loop. DDP pairs tensors by position, so two of one shape in another order are silently
    exchanged. A warning for numeric hyperparameters and library versions. A note for paths, seeds, rank ids
    and other text. Text is compared by digest and never shown, nor is a number whose name looks like a secret.
    Floats that differ by a few units in the last place are equal.

    Fix: build the model and the Trainer from one config on every rank. Sort whatever comes from a `set` or
    a directory listing, and draw a trial's hyperparameters once, before the ranks start.
    """


def diverged_weights(names: Sequence[str], count: int, digests: Sequence[str], details: str) -> Finding:
    """`names` are the first of the `count` tensors that differ."""
    odd = ranks.odd_ranks(digests)
    if len(odd) == len(digests):
        where, lines = (
            "between ranks, with no majority",
            [f"weights with digest {d[:8]}" for d in digests],
        )
    else:
        strays = set(odd)
        where = f"on {ranks.named(odd)}"
        lines = ["differs from the majority" if r in strays else "the majority" for r in range(len(digests))]
    return DivergedWeights.finding(
        "error",
        names[0],
        f"Weights differ {where}, in {plural(count, 'tensor')}: {first_few(names, count=count)}. {details.strip()}",
        ranks=ranks.evidence(lines),
        consequence="The ranks now train different models, and a checkpoint would hold rank 0's alone.",
        fix="find what writes to these from rank-local data or on some ranks only; give it the same input"
        " everywhere (lightning_ddp_guard.gather), or broadcast the result",
    )


def unsynced_gradients(names: list[str], digests: Sequence[str], cause: str, fix: str, line: Line | None) -> Finding:
    return UnsyncedGradients.finding(
        "error",
        names[0],
        f"{plural(len(names), 'tensor')} stepped on rank-local gradients: {first_few(names)}. {cause}",
        ranks=ranks.evidence([f"weights with digest {digest[:8]}" for digest in digests]),
        consequence="Each rank trains its own copy on its own share of the data.",
        fix=fix,
        location=location(line),
        explains=(DivergedWeights.id, DivergedOptimizer.id),
    )


def untrained_parameters(names: Sequence[str], count: int, stale: int, sharded: bool) -> Finding:
    return UntrainedParameters.finding(
        "error",
        names[0],
        f"The optimizer holds {plural(stale, 'tensor')} that the model no longer uses, and not the"
        f" {plural(count, 'parameter')} that took their place: {first_few(names, count=count)}.",
        consequence="These get gradients, and never change.",
        fix=f"make the optimizer after {'the model is sharded' if sharded else 'the last change to the model'},"
        " from its parameters() as they are then",
        explains=(UnsyncedGradients.id, DivergedWeights.id),
    )


def diverged_optimizer(names: list[str], values: Sequence[str], words: Wording) -> Finding:
    return DivergedOptimizer.finding(
        "error",
        names[0],
        f"The optimizers differ between ranks in {first_few(names)}.",
        ranks=ranks.evidence(values),
        consequence="The same gradient moves each rank's weights differently.",
        fix=f"step, skip and set learning rates alike on every rank, from shared values ({words.shared_values})",
        explains=(DivergedWeights.id,),
    )


def mismatched_config(severity: Severity, what: str, names: list[str], values: Sequence[str]) -> Finding:
    consequence, fix = {
        "tensors": (
            "DDP pairs tensors by position, so it copies and averages the wrong ones.",
            "register parameters and buffers alike and in one order on every rank; sort any set or listing",
        ),
        "Trainer settings": (
            "The ranks run different loops.",
            "give every rank's Trainer the same arguments",
        ),
        "hyperparameters": (
            "The ranks may be training towards different ends." if severity != "info" else "",
            "choose hyperparameters once, before the ranks start, and pass them to all",
        ),
        "library versions": (
            "The same step may compute differently.",
            "install the same versions on every node",
        ),
    }[what]
    return MismatchedConfig.finding(
        severity,
        names[0],
        f"The ranks' {what} differ: {first_few(names)}.",
        ranks=ranks.evidence(values),
        consequence=consequence,
        fix=fix,
        explains=(DivergedOptimizer.id, DivergedWeights.id) if what != "library versions" else (),
    )
