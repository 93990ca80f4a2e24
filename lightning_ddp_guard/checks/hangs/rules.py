from collections.abc import Mapping, Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.line import Line, location
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.status import Clue, IssuedCollective, RaisedError, RankStatus
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.core.wording import Wording

FAMILY = "HangGuard"
_ON_EVERY_RANK = "call {} on every rank, outside the condition, and use its result on rank 0 alone"
_LOG = "call self.log on every rank; for a value that rank 0 alone has, pass rank_zero_only=True in place of sync_dist"
# By the function that the user's line called: its name for a reader, and its remedy.
_LONE_CALLS = {
    "save_checkpoint": (
        "save_checkpoint",
        "call trainer.save_checkpoint on every rank, outside the condition; it writes on rank 0 alone by itself",
    ),
    "compute": (
        "a torchmetrics compute()",
        _ON_EVERY_RANK.format("compute()") + "; for one rank's own share, make the metric with sync_on_compute=False",
    ),
    "log": ("self.log with sync_dist=True", _LOG),
    "log_dict": ("self.log_dict with sync_dist=True", _LOG),
    "log_dir": ("trainer.log_dir", "read trainer.log_dir on every rank, ahead of the condition, since it broadcasts"),
    "_wrapped_call_impl": (
        "a forward pass with a collective",
        "run that forward pass on every rank; or put the model in evaluation mode, and go around the DDP wrapper with"
        " its .module",
    ),
}


class UnevenBatches(Rule, family=FAMILY, repairable=True):
    """Ranks have different numbers of training batches.

    An error, before the first batch for loaders with a length; for streams, as soon as one rank runs out
    while another goes on. The ranks' collectives then pair wrongly: the job hangs, crashes, or exits 0 with
    its ranks in different epochs. Uneven evaluation is legal, and so is a `max_steps` that ends the run first.
    A plain loop may go round its loader or use `Join`, so there it fires once a rank has run out and does not go on.

    Fix: give every rank the same number of batches. Cut the shards to the shortest, or set
    `limit_train_batches` to a number that every rank reaches.

    The repair ends each epoch with the shortest rank and reports how many batches were left. For streams it
    costs one small all-reduce a batch, and what was left is counted once, up to 100 batches.
    """


class RankLocalStop(Rule, family=FAMILY, formerly=("uneven-batches", "collective-mismatch")):
    """One rank alone ends its epoch, or the fit.

    An error when `trainer.should_stop` is set, or `on_train_batch_start` returns -1, on some ranks while another
    goes on. Lightning shares neither, so a stop that follows from a rank's own loss, clock or data leaves the others
    waiting for ever. A stop on all ranks at the same batch is fine, as `EarlyStopping` and `max_time` make it.
    In a plain loop, it is a script that is done on one rank while others wait in a later batch.

    Fix: decide together, with `stop = self.trainer.strategy.reduce_boolean_decision(stop, all=False)` on every
    rank, and act on that.
    """


class UnusedParameters(Rule, family=FAMILY, formerly=("collective-mismatch",)):
    """A parameter gets no gradient on some rank, and DDP will wait for it.

    An error, right after that backward pass; under manual optimization, at the optimizer step. DDP reduces a bucket
    only once all its gradients have come. A branch that one rank skips hangs the others; a layer that no rank uses
    leaves gradients unaveraged, and torch raises one step later. It is DDP's reducer that is asked, so parameters that
    `find_unused_parameters=True` or `static_graph=True` deals with are fine.

    Fix: pass `find_unused_parameters=True`; or remove or freeze the parameter before DDP wraps the model.
    """


class CollectiveMismatch(Rule, family=FAMILY):
    """Ranks wait in different collectives of one group.

    An error after `hang_timeout` without progress on any rank. It is a proven deadlock, so the report is
    written and every rank is ended with exit code 1, unless `fail_on="never"`. The proof is what each rank
    has enqueued, so it holds on NCCL too, where a host runs on and blocks somewhere else. The finding gives each
    rank's collective with the line that issued it, and where that rank stands now. On a mesh, ranks may also wait
    for each other in a circle, each in another group.

    The usual cause is a collective on some ranks only: `self.all_gather`, `self.log(sync_dist=True)`,
    a torchmetrics `compute()`, `trainer.save_checkpoint` or `trainer.log_dir` under `if rank == 0`. The finding
    names that call and its own remedy, where one line stands out among the latest 128 collectives.

    Fix: make the call on every rank, and use the result on rank 0 alone.
    """


class StalledRank(Rule, family=FAMILY):
    """Other ranks wait for one that is stuck, frozen or gone.

    A warning after `hang_timeout` without progress on any rank. The job is left running, because a long save
    or evaluation on rank 0 is legal; with `on_hang="abort"` it is an error and the job is ended. A rank whose
    process has died is an error at once; survivors that then stand still for `hang_timeout`, as they do on NCCL,
    are ended, unless `fail_on="never"`. Nothing fires when all ranks are slow together, or while one is stopped in
    a debugger. On a mesh, waits are followed from group to group, to the rank that waits for no one.

    Fix: look at the line that the finding names. If the wait is meant, raise `hang_timeout`, or use
    `ignore=["stalled-rank:rank 0"]`. For a dead rank, look in the system log for the out-of-memory killer.
    """


class SlowRank(Rule, family=FAMILY):
    """One rank's own work keeps the others waiting, batch after batch.

    Step times hide it, since all ranks wait for the slowest. So a few batches are timed every other second, and split
    into loading, the forward and backward passes, and waits for other ranks. A warning where a rank's own part takes
    18% longer than a typical rank's in most of 24 batches or more, the others are seen to wait, and that costs 10% of
    the job's time and 2 ms a batch. The first batches, hooks, the optimizer, evaluations and checkpoints do not count,
    nor does the wait for a CPU core; on a machine that is short of cores, it takes 60%.

    On a GPU the times come from CUDA events, which need no synchronisation. A loader with workers is judged by what
    those need for a batch, which is known only where they are forked. It is skipped under tensor parallelism, and for
    a sharded model on GPUs, whose waits cannot be timed.

    Fix: for compute, look at that GPU's clock, temperature and other users (`nvidia-smi -q -d PERFORMANCE`), and at
    whether the rank gets longer samples. For data, look at its host's disk, network and free cores.
    """


DATA = "loading data"


def slow_rank(
    rank: int, host: str, loads: bool, milliseconds: float, share: float, lines: Mapping[int, str]
) -> Finding:
    who = ranks.named([rank])
    compute = "look at that device's clock, temperature and other users, and at whether the rank gets longer samples"
    return SlowRank.finding(
        "warning",
        who,
        f"{who.capitalize()}, on {host}, spends {milliseconds:,.1f} ms a batch more on {DATA if loads else 'compute'}"
        " than a typical rank, and the others wait for it.",
        ranks=ranks.evidence(lines),
        consequence=f"That costs {share:.0%} of the job's time.",
        fix="look at that host's disk, network and free cores, or give its loader more workers" if loads else compute,
    )


def uneven_batches(message: str, lines: Sequence[str] | Mapping[int, str], fewest: float, words: Wording) -> Finding:
    limit = f", or {words.limit_batches.format(int(fewest))}" if fewest else ""
    return UnevenBatches.finding(
        "error",
        "training batches",
        message,
        ranks=ranks.evidence(lines),
        consequence="The ranks' collectives stop pairing up: the job hangs, or ends with ranks in different epochs.",
        fix=f"cut the ranks' shards to the shortest{limit}{UnevenBatches.or_repair()}",
        explains=(CollectiveMismatch.id, StalledRank.id),
    )


def rank_local_stop(alone: Sequence[int], going: Sequence[int], stopped: RankStatus, words: Wording) -> Finding:
    who, place, skipped = ranks.named(alone), stopped.training, stopped.training.end == "-1"
    message = f"trainer.should_stop was set on {who} alone, in epoch {place.epoch}."
    if skipped:
        message = f"on_train_batch_start returned -1 on {who} alone, at batch {stopped.batch} of epoch {place.epoch}."
    return RankLocalStop.finding(
        "error",
        "training batches",
        message,
        ranks=ranks.evidence(
            dict.fromkeys(alone, "ends the epoch" if skipped else "ends the fit") | dict.fromkeys(going, "goes on")
        ),
        consequence="The ranks that go on wait for ever, or pair their collectives with the wrong ones.",
        fix=f"{words.share_decision} on every rank; then {'return -1' if skipped else 'set should_stop'} if stop",
        location=None if skipped else location(stopped.clue.line),
        explains=(CollectiveMismatch.id, StalledRank.id),
    )


def left_alone(alone: Sequence[int], going: Sequence[int], batches: int, words: Wording) -> Finding:
    return RankLocalStop.finding(
        "error",
        "training batches",
        f"The script is done on {ranks.named(alone)} alone, after {plural(batches, 'batch')}.",
        ranks=ranks.evidence(
            dict.fromkeys(alone, "has left the loop") | dict.fromkeys(going, "waits in a later batch")
        ),
        consequence="The ranks that go on wait for ever, or fail on a closed connection.",
        fix=words.share_decision,
        explains=(CollectiveMismatch.id, StalledRank.id),
    )


def left_waiting(done: Sequence[int], waiting: int, line: Line | None) -> Finding:
    return CollectiveMismatch.finding(
        "error",
        f"rank {waiting}",
        f"The script is done on {ranks.named(done)}, while rank {waiting} waits in a collective.",
        consequence="That rank hangs, or fails on a closed connection.",
        fix="make this call on every rank, outside any condition on the rank",
        location=location(line),
    )


def unused_parameters(lacking: Mapping[int, Clue], others: Sequence[int], words: Wording) -> Finding:
    first = lacking[min(lacking)]
    lines = {rank: f"no gradient for {first_few(clue.names, count=clue.count)}" for rank, clue in lacking.items()}
    unneeded = "" if others else "; if no step needs them, remove or freeze them before DDP wraps the model"
    fix = {
        "static_graph": f"the graph changes between steps, so drop static_graph=True, and {words.find_unused}",
        "searched": "DDP counts whatever the forward pass returns as used, so return only what the loss is made of",
    }.get(first.detail, words.find_unused + unneeded)
    return UnusedParameters.finding(
        "error",
        first.names[0],
        f"On {ranks.named(sorted(lacking))}, the backward pass left {plural(first.count, 'parameter')} without a"
        f" gradient: {first_few(first.names, count=first.count)}.",
        ranks=ranks.evidence(lines | dict.fromkeys(others, "waits in the all-reduce")),
        consequence="DDP waits for them, so the other ranks hang."
        if others
        else "DDP waits for them, so this step is not averaged, and the next one raises.",
        fix=fix,
        explains=(CollectiveMismatch.id, StalledRank.id, "unsynced-gradients", "diverged-weights"),
    )


def collective_mismatch(
    operations: Sequence[str],
    timeout: float,
    raised: RaisedError | None,
    evidence: dict[str, str],
    lone: Mapping[int, IssuedCollective],
    words: Wording,
) -> Finding:
    message = f"Deadlock: ranks have waited {timeout:g} s in different collectives of one group."
    fix = (
        f"make the same collective calls on every rank; look for {words.hidden_collectives} under a condition that"
        " depends on the rank or its data"
    )
    call = next(iter(lone.values()), None)
    if line := call.line if call and not raised else None:
        name = call.operation if call and line.callee in ("", "wrapper") else line.callee
        name, fix = _LONE_CALLS.get(name, (name, _ON_EVERY_RANK.format(name)))
        message += f" Only {ranks.named(list(lone))} reached {name}, at {line}."
    if raised:
        message += f" It began when rank {raised.rank} raised {raised.type} at {raised.where}."
        fix = "mend that exception; a checkpoint on exception waits for ranks that did not raise"
    return CollectiveMismatch.finding(
        "error",
        " against ".join(operations),
        message,
        ranks=evidence,
        consequence="No rank can go on, and the process group's timeout would blame an innocent one.",
        fix=fix,
        location=location(line),
    )


def waiting_in_a_circle(circle: Sequence[int], timeout: float, evidence: dict[str, str], line: Line | None) -> Finding:
    chain = ", which waits for ".join(f"rank {rank}" for rank in (*circle[1:], circle[0]))
    return CollectiveMismatch.finding(
        "error",
        "process groups",
        f"Deadlock across process groups, for {timeout:g} s: rank {circle[0]} waits for {chain}.",
        ranks=evidence,
        consequence="No rank can go on, and the process group's timeout would blame an innocent one.",
        fix="make the same collective calls on every rank of a group, and use the groups in one order on all ranks",
        location=location(line),
    )


def stalled_rank(
    severity: Severity,
    late: Sequence[int],
    *,
    seconds: float,
    silent: bool,
    ends: bool,
    evidence: dict[str, str],
    line: Line | None,
) -> Finding:
    what = "stopped answering" if silent else "kept the others waiting"
    return StalledRank.finding(
        severity,
        f"rank {late[0]}",
        f"{ranks.named(late).capitalize()} {what} for {seconds:.0f} s.",
        ranks=evidence,
        consequence="The job is ended."
        if ends
        else "The job is left as it is; the process group's timeout will end it.",
        fix="look at where that rank stands; if the wait is meant, raise hang_timeout",
        location=location(line),
    )


def dead_rank(dead: Sequence[int], evidence: dict[str, str]) -> Finding:
    return StalledRank.finding(
        "error",
        f"rank {dead[0]}",
        f"{ranks.named(dead).capitalize()} died.",
        ranks=evidence,
        consequence="The job cannot go on without it.",
        fix="look in that rank's output and its machine's system log, first for the out-of-memory killer",
    )
