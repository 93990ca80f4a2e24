from collections.abc import Mapping, Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.status import RaisedError

FAMILY = "HangGuard"


class UnevenBatches(Rule, family=FAMILY, repairable=True):
    """Ranks have different numbers of training batches.

    An error, before the first batch for loaders with a length; for streams, as soon as one rank runs out
    while another goes on. The ranks' collectives then pair wrongly: the job hangs, crashes, or exits 0 with
    its ranks in different epochs. Uneven evaluation is legal, and so is a `max_steps` that ends the run first.

    Fix: give every rank the same number of batches. Cut the shards to the shortest, or set
    `limit_train_batches` to a number that every rank reaches.

    The repair ends each epoch with the shortest rank and reports how many batches were left. For streams it
    costs one small all-reduce a batch, and what was left is counted once, up to 100 batches.
    """


class CollectiveMismatch(Rule, family=FAMILY):
    """Ranks wait in different collectives of one group.

    An error after `hang_timeout` without progress on any rank. It is a proven deadlock, so the report is
    written and every rank is ended with exit code 1, unless `fail_on="never"`. The proof is what each rank
    has enqueued, so it holds on NCCL too, where a host runs on and blocks somewhere else. The finding gives each
    rank's collective with the line that issued it, and where that rank stands now.

    The usual cause is a collective on some ranks only: `self.all_gather`, `self.log(sync_dist=True)`,
    a torchmetrics `compute()`, `trainer.save_checkpoint` or `trainer.log_dir` under `if rank == 0`.

    Fix: make the call on every rank, and use the result on rank 0 alone.
    """


class StalledRank(Rule, family=FAMILY):
    """Other ranks wait for one that is stuck, frozen or gone.

    A warning after `hang_timeout` without progress on any rank. The job is left running, because a long save
    or evaluation on rank 0 is legal; with `on_hang="abort"` it is an error and the job is ended. A rank whose
    process has died is an error at once; survivors that then stand still for `hang_timeout`, as they do on NCCL,
    are ended, unless `fail_on="never"`. Nothing fires when all ranks are slow together, or while one is stopped in
    a debugger.

    Fix: look at the line that the finding names. If the wait is meant, raise `hang_timeout`, or use
    `ignore=["stalled-rank:rank 0"]`. For a dead rank, look in the system log for the out-of-memory killer.
    """


def uneven_batches(message: str, lines: Sequence[str] | Mapping[int, str]) -> Finding:
    return UnevenBatches.finding(
        "error",
        "training batches",
        message,
        ranks=ranks.evidence(lines),
        consequence="The ranks' collectives stop pairing up: the job hangs, or ends with ranks in different epochs.",
        fix="give every rank the same number of batches (cut the shards to the shortest, or set"
        ' limit_train_batches), or pass fix=["uneven-batches"]',
        explains=(CollectiveMismatch.id, StalledRank.id),
    )


def collective_mismatch(
    operations: Sequence[str], timeout: float, raised: RaisedError | None, evidence: dict[str, str]
) -> Finding:
    message = f"Deadlock: ranks have waited {timeout:g} s in different collectives of one group."
    fix = (
        "make the same collective calls on every rank; look for self.all_gather, sync_dist=True, compute(),"
        " save_checkpoint or log_dir under a condition that depends on the rank or its data"
    )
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
    )


def stalled_rank(
    severity: Severity, late: Sequence[int], *, seconds: float, silent: bool, ends: bool, evidence: dict[str, str]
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
