"""The fix for each cause, and its line. A fix follows from what the job was seen to do, and never advises that."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_ddp_guard.checks.divergence.judges import routes
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.preflight.compare.activations import LayerDifference
from lightning_ddp_guard.preflight.compare.losses import Term
from lightning_ddp_guard.preflight.record.observations import CollectiveCall, JobFacts, Passes

GATHER = "lightning_ddp_guard.gather"
_CONVERT = "lightning_ddp_guard.SyncBatchNorm.convert_sync_batchnorm"


class Advice(NamedTuple):
    fix: str
    line: Line | None = None
    seen: str = ""  # a sentence for the message


def _gathers(calls: Sequence[CollectiveCall]) -> CollectiveCall | None:
    return next((call for call in calls if call.operation == "all_gather"), None)


def for_unreduced(name: str, job: JobFacts, passes: Passes, were_averaged: bool) -> Advice:
    """`were_averaged`: the ranks' gradients were still equal after the backward pass."""
    if job.words.is_sharded and not were_averaged:
        origin: routes.Origin = "unsharded" if name in job.outside_reducer else "part of the mesh"
        is_off = passes.last_backward == "unsynced"
        seen, fix, line = routes.explain("reducer" if is_off else origin, routes.Route(passes.last_backward), job.words)
        return Advice(fix, passes.last_backward_line if is_off else job.lines.get(name), seen)
    if name in job.outside_reducer and not job.words.is_sharded and passes.last_backward != "unwrapped":
        return Advice(
            f"{job.words.register_parameters}, and hold them still with a learning rate of 0",
            job.lines.get(name),
            "It was frozen or not part of the module when DDP wrapped that, so DDP does not average it.",
        )
    if were_averaged:
        fix = "change gradients only by values that all ranks share, or move that change into the loss"
        return Advice(fix, job.edits_gradients, "DDP averaged them, and each rank changes them in its own way.")
    backward = passes.last_backward
    if backward == "synced" and not job.static_graph and not job.has_comm_hook:
        fix = "use each parameter only inside the forward pass that DDP runs, and let one backward pass reach it"
        return Advice(fix, passes.last_backward_line, "DDP did not average them.")
    route = routes.Route(
        backward, job.manual_optimization, job.static_graph, job.has_comm_hook, line=passes.last_backward_line
    )
    seen, fix, line = routes.explain("reducer", route, job.words)
    return Advice(fix, line, seen)


def for_a_later_change(job: JobFacts, passes: Passes) -> Advice:
    """The gradients agree after the backward pass, and not at the optimizer."""
    seen = "They agree after the backward pass, and are changed before the optimizer gets them."
    if passes.later_collectives:
        call = passes.later_collectives[0]
        fix = f"drop the {call.operation}: DDP has averaged the gradients, so they and their norm are global already"
        return Advice(fix, call.line, seen)
    fix = "DDP has averaged the gradients: clip or scale them as in one process, without the world size"
    return Advice(fix, job.edits_gradients, seen)


def for_an_equal_loss(job: JobFacts, passes: Passes) -> Advice | None:
    """What can change a gradient on its way back."""
    suspects = [
        call
        for call in passes.collectives
        if call.of_floats and (call.route == "plain" or (call.route == "function" and not passes.backward_communicates))
    ]
    call = max(suspects, key=lambda call: call.requires_grad, default=None)
    if job.has_comm_hook and not (call and call.requires_grad):
        fix = "have the hook return the exact mean of the ranks' buckets, or leave it out"
        return Advice(fix, None, "The gradients pass through a communication hook.")
    if call is None:
        return None
    replacement = f"{GATHER}(x)" if call.operation == "all_gather" else f"{GATHER}(x[None]).sum(0)"
    return Advice(f"the {call.operation} drops the other ranks' gradient: use {replacement}", call.line)


def for_a_factor(factor: float, job: JobFacts, passes: Passes, terms: Sequence[Term]) -> Advice:
    if factor > 1 and passes.later_collectives:
        call = passes.later_collectives[0]
        return Advice(f"divide the result of the {call.operation} by the number of ranks", call.line)
    if factor < 1 and (summed := next((term for term in terms if term.is_a_plain_sum), None)):
        return Advice('DDP averages over ranks: use a mean (reduction="mean") in place of the sum', summed.line)
    fix = "DDP already averages over ranks: leave the world size out of the loss and the gradients"
    return Advice(fix, job.reads_world_size or job.edits_gradients)


def for_a_buffer(name: str, job: JobFacts, passes: Passes) -> Advice:
    line = job.lines.get(name)
    if (call := _gathers(passes.collectives)) is None:
        return Advice(f"update it from {GATHER}(x); with lightly, pass gather_distributed=True", line)
    return Advice(f"update it from the whole of a gather, in the ranks' order; the step has one at {call.line}", line)


def for_batchnorm(found: LayerDifference, job: JobFacts) -> Advice:
    line, has_own_forward = job.lines.get(found.module, found.line), found.module in job.batchnorms_with_own_forward
    if job.asks_for_sync_batchnorm and has_own_forward:
        return Advice(f"drop the flag and call {_CONVERT}(model)", found.line or line)
    if job.asks_for_sync_batchnorm:
        seen = "It is made after sync_batchnorm=True has converted the model."
        return Advice(f"make it in __init__ or configure_model, or wrap it in {_CONVERT}(layer)", line, seen)
    fix = f"call {_CONVERT}(model)" if has_own_forward else job.words.sync_batchnorm
    return Advice(f"{fix}, or accept it with --accept-batchnorm", line)


def for_a_layer(found: LayerDifference, passes: Passes) -> Advice:
    if call := next((call for call in passes.collectives if found.module in call.modules), None):
        fix = "take every statistic from its collective's result, weigh ranks by their samples, and mask padding out"
        return Advice(fix, call.line)
    return Advice(f"take batch statistics over {GATHER}(x), and mask padding out", found.line)


def for_uneven_targets(term: Term, accumulates: bool) -> Advice:
    fix = 'make the loss lightning_ddp_guard.global_mean(summed_loss, target_count), with reduction="sum"'
    if accumulates:
        fix += "; lightning_ddp_guard.AccumulatedMean averages over the micro-batches of a step too"
    return Advice(fix, term.line)


def for_a_coupled_loss(term: Term | None, passes: Passes) -> Advice:
    line = term.line if term else None
    if call := _gathers(passes.collectives):
        fix = (
            "gather every tensor that the loss pairs, targets and masks too, and keep them in one order; in the"
            " ranks' order, a rank's own samples start at rank * len(x)"
        )
        return Advice(fix, line or call.line, f"The step gathers at {call.line}.")
    fix = f"compute the loss on {GATHER}(features), and gather its targets too"
    if term is None:  # nothing of the loss was seen
        fix += "; for a mean over tokens, return lightning_ddp_guard.global_mean(summed_loss, target_count)"
    return Advice(fix, line)
