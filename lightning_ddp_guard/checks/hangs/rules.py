from collections.abc import Mapping, Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.runtime.check import Alarm
from lightning_ddp_guard.runtime.pulse import Pulse, waits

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
    written and every rank is ended with exit code 1, unless `fail_on="never"`. The finding groups the ranks
    by stage, epoch, batch, line of your code and collective.

    The usual cause is a collective on some ranks only: `self.all_gather`, `self.log(sync_dist=True)`,
    a torchmetrics `compute()`, `trainer.save_checkpoint` or `trainer.log_dir` under `if rank == 0`.

    Fix: make the call on every rank, and use the result on rank 0 alone.
    """


class StalledRank(Rule, family=FAMILY):
    """Other ranks wait for one that is stuck, frozen or gone.

    A warning after `hang_timeout` without progress on any rank. The job is left running, because a long save
    or evaluation on rank 0 is legal; with `on_hang="abort"` it is an error and the job is ended. A rank whose
    process has died is an error at once, and the job ends as it would have. Nothing fires when all ranks are
    slow together, or while one is stopped in a debugger.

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


def ran_out(pulses: Mapping[int, Pulse]) -> Finding | None:
    """Whether one rank's epoch has ended where another's goes on. Old pulses cannot make this true."""
    training = {rank: pulse["training"] for rank, pulse in pulses.items() if "training" in pulse}
    ended = [state for rank, state in training.items() if state[2] and not pulses[rank].get("ending")]
    if not ended:
        return None
    epoch, count, why = min(ended)
    going = {
        rank
        for rank, (its_epoch, its_count, its_why) in training.items()
        if its_epoch == epoch
        and (its_count > count or (its_count == count and not its_why and (why == "data" or _wants_more(pulses[rank]))))
    }
    if not going:
        return None
    short = [rank for rank, state in training.items() if state[2] and (state[0], state[1]) == (epoch, count)]
    batches = plural(pulses[short[0]]["batch"] + 1, "batch")
    lines = dict.fromkeys(short, f"ends the epoch after {batches}") | dict.fromkeys(going, "goes on")
    return uneven_batches(f"Epoch {epoch} ends on {ranks.named(short)} while other ranks have more batches.", lines)


def _wants_more(pulse: Pulse) -> bool:
    return bool(pulse.get("between_batches"))


def diagnose(pulses: Mapping[int, Pulse], timeout: float, brief: float, abort: bool) -> Alarm | None:
    """One diagnosis for the whole job. After a failed collective, `brief` seconds of standstill are enough."""
    if any(pulse.get("debugger") or pulse.get("state") == "traced" for pulse in pulses.values()):
        return None
    if dead := [rank for rank, pulse in pulses.items() if pulse.get("state") == "dead"]:
        return Alarm(_stalled("error", dead, "died", pulses, "The job cannot go on without it."), abort)
    broken = any(pulse.get("ending") == "broken" for pulse in pulses.values())
    raised = [rank for rank, pulse in pulses.items() if pulse.get("error")]
    if broken and (raised or any(pulse.get("gone") for pulse in pulses.values())):
        return None  # that exception, or that exit, is the explanation
    limit = brief if broken else timeout
    if any(_standstill(pulse) < limit and pulse.get("ending") != "broken" for pulse in pulses.values()):
        return None
    waiting = {rank for rank, pulse in pulses.items() if waits(pulse) and pulse.get("silent", 0) < limit / 2}
    if not waiting:
        return None
    if deadlocked := _deadlock({rank: pulses[rank] for rank in waiting}):
        return Alarm(_mismatch(deadlocked, pulses, raised, timeout), True)
    late = [rank for rank in pulses if rank not in waiting]
    if not late:
        # On NCCL the operations may be unknown. Ranks in a guard's round are about to be released.
        places = [(pulse.get("line"), pulse.get("place")) for pulse in pulses.values()]
        calls = [pulse.get("collective") or {} for pulse in pulses.values()]
        unknown = not all(call.get("operation") and call.get("group") for call in calls)
        if broken or ranks.agree(places) or not unknown or any(pulse.get("round") for pulse in pulses.values()):
            return None
        late = ranks.odd_ranks(places)
    silent = all(pulses[rank].get("silent", 0) >= limit / 2 for rank in late)
    what = "stopped answering" if silent else "kept the others waiting"
    ends = abort and not broken
    outlook = "The job is ended." if ends else "The job is left as it is; the process group's timeout will end it."
    seconds = max(_standstill(pulses[rank]) for rank in late)
    finding = _stalled("error" if ends or broken else "warning", late, f"{what} for {seconds:.0f} s", pulses, outlook)
    return Alarm(finding, ends)


def _standstill(pulse: Pulse) -> float:
    return pulse.get("idle", 0) + pulse.get("silent", 0)


def _deadlock(waiting: Mapping[int, Pulse]) -> list[str]:
    """The different collectives that ranks of one group wait in."""
    by_group: dict[str, dict[tuple[str, str], None]] = {}
    for _, pulse in sorted(waiting.items()):
        if (call := pulse.get("collective")) and call["operation"] and call["group"] and not pulse.get("round"):
            by_group.setdefault(call["group"], {})[call["operation"], call["shapes"]] = None
    return next(([operation for operation, _ in calls] for calls in by_group.values() if len(calls) > 1), [])


def _mismatch(operations: list[str], pulses: Mapping[int, Pulse], raised: list[int], timeout: float) -> Finding:
    message = f"Deadlock: ranks have waited {timeout:g} s in different collectives of one group."
    fix = (
        "make the same collective calls on every rank; look for self.all_gather, sync_dist=True, compute(),"
        " save_checkpoint or log_dir under a condition that depends on the rank or its data"
    )
    if raised and (error := pulses[raised[0]].get("error")):
        message += f" It began when rank {raised[0]} raised {error['type']} at {error['where']}."
        fix = "mend that exception; a checkpoint on exception waits for ranks that did not raise"
    return CollectiveMismatch.finding(
        "error",
        " against ".join(operations),
        message,
        ranks=_whereabouts(pulses),
        consequence="No rank can go on, and the process group's timeout would blame an innocent one.",
        fix=fix,
    )


def _stalled(severity: Severity, late: list[int], what: str, pulses: Mapping[int, Pulse], outlook: str) -> Finding:
    fix = "look at where that rank stands; if the wait is meant, raise hang_timeout"
    if what == "died":
        fix = "look in that rank's output and its machine's system log, first for the out-of-memory killer"
    return StalledRank.finding(
        severity,
        f"rank {late[0]}",
        f"{ranks.named(late).capitalize()} {what}.",
        ranks=_whereabouts(pulses),
        consequence=outlook,
        fix=fix,
    )


def _whereabouts(pulses: Mapping[int, Pulse]) -> dict[str, str]:
    return ranks.evidence({rank: _where(pulse) for rank, pulse in pulses.items()})


def _where(pulse: Pulse) -> str:
    if "stage" not in pulse:
        return "never heard from"
    place = f"{pulse['stage']}, epoch {pulse['training'][0]}, batch {max(pulse['batch'], 0)}, in {pulse['place']}"
    if pulse.get("state") or pulse.get("silent", 0) > 1:
        state = {"dead": "dead", "stopped": "frozen"}.get(pulse.get("state", ""), "silent")
        return f"{'has left' if pulse.get('gone') else state}; last seen in {place}"
    if pulse.get("round"):
        doing = "waits for the others"
    elif call := pulse.get("collective"):
        doing = f"waits in {call['operation'] or 'a collective'} {call['shapes']}".strip()
    else:
        doing = "its collective failed" if pulse.get("ending") == "broken" else "waits" if waits(pulse) else "busy"
    return f"{doing}; {place}" + (f", at {pulse['line']}" if pulse.get("line") else "")
