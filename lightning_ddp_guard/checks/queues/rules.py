from collections.abc import Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import first_few, plural

FAMILY = "QueueGuard"


class UngatheredQueue(Rule, family=FAMILY, folds=True):
    """A queue or memory bank takes each rank's own keys.

    An error where DDP's buffer broadcast then throws away all but rank 0's; a warning where the ranks'
    queues are independent (no broadcast, manual optimization, or a plain attribute). Independent queues are
    fine where the step gathers them, or sums them, to read them.

    A queue is found by how one step writes it: a batch's worth of rows or columns replaced, or all of them
    shifted along. Its name does not matter, nor whether it is persistent, made late or rebound each step.
    A plain attribute that is written in place counts if the loss reads its earlier rows, or if it is named like
    a queue, bank or memory. `QueueGuard(queues=[globs])` names more.

    Fix: enqueue `lightning_ddp_guard.gather(keys)`, and move the pointer by the gathered size. With lightly,
    pass `gather_distributed=True`.
    """


class RankLocalState(Rule, family=FAMILY):
    """A buffer drifts apart, or a tensor attribute differs from the start.

    A warning. A codebook, centre or moving average that is updated from the local batch is either
    overwritten with rank 0's at the next forward, or left different on each rank. A plain tensor attribute,
    such as a random projection, is never copied from rank 0 at all; it counts once two training steps have
    read it on every rank. The statistics of normalisation layers and quantisation observers, torchmetrics states,
    outputs cached on the module, memory-mapped tensors, and differences of a few units in the last place are left out.
    So is a total that nothing overwrites, and that the code sums over the ranks wherever it reads it.

    Fix: update the buffer from `lightning_ddp_guard.gather(values)`, or all-reduce the update. Register a
    constant tensor with `register_buffer`, so that DDP copies rank 0's.
    """


def ungathered_queue(name: str, keys: list[int], overwritten: bool, libraries: Sequence[str]) -> Finding:
    world = len(keys)
    fix = "enqueue lightning_ddp_guard.gather(keys); with lightly, pass gather_distributed=True"
    if "lightly" in libraries:
        fix = "pass gather_distributed=True to lightly's loss or memory bank"
    elif "pl_bolts" in libraries:
        fix = 'lightning-bolts gathers only under a DDPStrategy: use strategy="ddp_guard" or "ddp"'
    message = f"Each rank enqueued its own {plural(keys[0], 'key')}; the global batch has {sum(keys):,}."
    if not keys[0]:
        message = "Each rank wrote its own values to this queue."
    if overwritten:
        lines = ["kept", *["overwritten by DDP's buffer broadcast at the next forward"] * (world - 1)]
        harm = f"Only 1 in {world} keys is kept, and the negatives are {world} times staler."
    else:
        lines = ["keeps a queue of its own"] * world
        harm = f"A rank never meets the others' keys, and its negatives are {world} times staler."
    return UngatheredQueue.finding(
        "error" if overwritten else "warning",
        name,
        message,
        ranks=ranks.evidence(lines),
        consequence=harm,
        fix=fix,
    )


def drifting_buffers(names: list[str], world: int, overwritten: bool, is_total: bool) -> Finding:
    rest = "overwritten by DDP's buffer broadcast at the next forward" if overwritten else "keeps its own value"
    return RankLocalState.finding(
        "warning",
        names[0],
        f"A training step leaves {plural(len(names), 'buffer')} different on each rank: {first_few(names)}.",
        ranks=ranks.evidence(["kept, and saved in checkpoints", *[rest] * (world - 1)]),
        consequence=f"What is saved has seen 1 in {world} of the samples.",
        fix="the broadcast spoils this total before it is summed: keep it in a torchmetrics.SumMetric, or pass"
        " broadcast_buffers=False"
        if is_total
        else "update it from lightning_ddp_guard.gather(values), or all-reduce the update",
    )


def differing_attributes(names: list[str], evidence: dict[str, str]) -> Finding:
    return RankLocalState.finding(
        "warning",
        names[0],
        f"{plural(len(names), 'tensor attribute')} differed between ranks from the start: {first_few(names)}.",
        ranks=evidence,
        consequence="DDP copies only parameters and buffers from rank 0, so each rank computes something else.",
        fix="register it with self.register_buffer(name, tensor)",
    )
