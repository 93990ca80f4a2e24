"""Why the gradients of a step differ between ranks. The fix follows from what the job was seen to do."""

from typing import Literal

from lightning_ddp_guard.checks.divergence.rules import UnsyncedGradients
from lightning_ddp_guard.core.job import Backward
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.core.wording import Wording

Origin = Literal["reducer", "frozen", "foreign", "unsharded", "part of the mesh", "peers"]
ON_A_MESH: dict[Origin, tuple[str, str]] = {  # the cause, and its fix
    "unsharded": (
        "No call of fully_shard covers them, so nothing averages their gradients.",
        "call fully_shard on their module too, or last on the whole model, once it has all its layers",
    ),
    "part of the mesh": (
        "fully_shard averages them on the mesh that it was given, and the data is split over more ranks than that.",
        "give fully_shard a mesh with every data-parallel dimension; of two, it replicates along the first",
    ),
    "peers": (
        "Tensor-parallel peers each work out these gradients by themselves, and theirs differ.",
        "give peers the same batch and the same random seed; if each has a part of the sequence, give the layer"
        " SequenceParallel() in the plan",
    ),
}


class Route(Frozen):
    """How one step came by its gradients."""

    backward: Backward = "synced"
    manual: bool = False  # under a Trainer's manual optimization
    static_graph: bool = False
    comm_hook: bool = False
    changed_at: Line | None = None  # where the user's code writes to gradients
    line: Line | None = None  # of the user's own backward pass or step


def explain(origin: Origin, route: Route, words: Wording) -> tuple[str, str, Line | None]:
    """The cause, its fix and its line."""
    if origin in ON_A_MESH:
        return *ON_A_MESH[origin], None
    if route.backward == "unsynced" and words.is_sharded:
        cause = "The last backward pass before the step ran with fully_shard's averaging switched off."
        return cause, "call set_requires_gradient_sync(True) before the last backward pass of each step", route.line
    if route.backward == "unwrapped":
        return "DDP wraps no model, and nothing else averages these gradients.", words.wrap_model, route.line
    if origin == "frozen":
        cause = "They did not require gradients when DDP wrapped the model, so its reducer does not hold them."
        fix = "leave them trainable until then, and hold them still with a learning rate of 0"
        return cause, fix + UnsyncedGradients.or_repair(), None
    if origin == "foreign":
        cause = "They were not parameters of the model when DDP wrapped it, so its reducer does not hold them."
        return cause, words.register_parameters + UnsyncedGradients.or_repair(), route.line
    if route.backward == "unseen" and route.manual:
        cause = "A plain backward() arms no all-reduce under manual optimization."
        return cause, "call self.manual_backward(loss), not loss.backward()", route.line
    if route.backward == "unseen":
        cause = "The step lies outside the loop's own, and a forward pass that goes around DDP arms no all-reduce."
        return cause, words.call_the_wrapper, route.line
    if route.backward == "around the wrapper":
        return "The forward pass went around DDP, so it armed no all-reduce.", words.call_the_wrapper, route.line
    if route.backward == "unsynced":
        cause = "The last forward or backward pass before the step ran under no_sync."
        return cause, "keep the last forward and backward pass before each step outside no_sync", route.line
    return _after_a_synced_pass(route)


def _after_a_synced_pass(route: Route) -> tuple[str, str, Line | None]:
    if route.static_graph and (route.manual or not route.changed_at):
        cause = (
            "With static_graph=True, DDP reduces only what it learnt from its first pass, and that has missed these."
        )
        return cause, "drop static_graph=True", None
    if route.comm_hook and not route.changed_at:
        cause = "The backward pass was synced through a communication hook, whose result differs between ranks."
        return cause, "have the hook all-reduce its bucket and return that result, or leave the hook out", None
    if route.changed_at:
        cause = f"The backward pass was synced, and {route.changed_at} changes the gradients afterwards."
        return (
            cause,
            "change them only by values that all ranks share, or move that change into the loss",
            route.changed_at,
        )
    cause = "The backward pass was synced, so something added to the gradients after it, or the link corrupts them."
    fix = (
        "look for a second, plain backward() or a tensor hook; if there is none, test the link: run nccl-tests, and"
        " try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1"
    )
    return cause, fix, route.line
