"""One diagnosis for a job that has stopped moving."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.judges.deadlock import (
    FROM_A_LAYER,
    FROM_DDP,
    Calls,
    lone_call,
    mismatched_calls,
    waiting_circle,
)
from lightning_ddp_guard.checks.hangs.rules import CollectiveMismatch, StalledRank
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Alarm, Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.core.status import IssuedCollective, RankStatus, awaited_ranks, waiting_ranks

Statuses = Mapping[int, RankStatus]


class StageEnded(Record):
    pass


@judges(StageEnded, CollectiveMismatch, StalledRank)
def judge_end(records: Sequence[StageEnded], settings: Settings) -> Outcomes:
    """Ranks that all got here have not hung."""
    yield from ()


def judge_standstill(statuses: Statuses, settings: Settings) -> Alarm | None:
    timeout, abort = settings.options.hang_timeout, settings.options.on_hang == "abort"
    if any(status.whereabouts.debugger or status.state == "traced" for status in statuses.values()):
        return None
    if dead := [rank for rank, status in statuses.items() if status.state == "dead"]:
        # gloo fails the survivors by itself, and they may save what they can. NCCL would leave them waiting.
        stuck = all(status.standstill >= timeout for status in statuses.values() if not (status.state or status.gone))
        return Alarm(rules.dead_rank(dead, _evidence(statuses, {})), abort or stuck)
    if (limit := _standstill_reached(statuses, timeout)) is None:
        return None
    answering = {rank: status for rank, status in statuses.items() if status.silent < limit / 2}
    if calls := mismatched_calls(answering):
        if settings.words.is_sharded:
            calls = {
                r: c._replace(operation=FROM_A_LAYER, shapes="") if c.operation == FROM_DDP else c
                for r, c in calls.items()
            }
        operations = list(dict.fromkeys((call.operation, call.shapes) for _, call in sorted(calls.items())))
        raised = next((status.error for status in statuses.values() if status.error), None)
        names, lone = [name for name, _ in operations], lone_call(answering, calls)
        finding = rules.collective_mismatch(names, timeout, raised, _evidence(statuses, calls), lone, settings.words)
        return Alarm(finding, True)
    if circle := waiting_circle(answering):
        line = next(filter(None, (statuses[rank].whereabouts.line for rank in circle)), None)
        return Alarm(rules.waiting_in_a_circle(circle, timeout, _evidence(statuses, {}), line), True)
    return _judge_stall(statuses, waiting_ranks(statuses) & set(answering), limit, abort)


def _is_broken(statuses: Statuses) -> bool:
    return any(status.ending == "broken" for status in statuses.values())


def _standstill_reached(statuses: Statuses, timeout: float) -> float | None:
    """The seconds that count as a hang, if every rank has stood still for them. After a failed collective, few do."""
    broken = _is_broken(statuses)
    if broken and any(status.error or status.gone for status in statuses.values()):
        return None  # that exception, or that exit, is the explanation
    limit = min(timeout, max(1.5, len(statuses) / 128)) if broken else timeout
    return (
        limit if all(status.standstill >= limit or status.ending == "broken" for status in statuses.values()) else None
    )


def _judge_stall(statuses: Statuses, waiting: set[int], limit: float, abort: bool) -> Alarm | None:
    idle = [rank for rank in statuses if rank not in waiting]
    # On NCCL a host runs on, so one that seems not to wait may be held by a third rank in another group.
    awaited = set[int]().union(*awaited_ranks(statuses).values())
    late = [rank for rank in idle if rank in awaited] or idle or _waiting_elsewhere(statuses)
    if not waiting or not late:
        return None
    broken = _is_broken(statuses)
    ends = abort and not broken
    finding = rules.stalled_rank(
        "error" if ends or broken else "warning",
        sorted(late),
        seconds=max(statuses[rank].standstill for rank in late),
        silent=all(statuses[rank].silent >= limit / 2 for rank in late),
        ends=ends,
        evidence=_evidence(statuses, {}),
        line=statuses[min(late)].whereabouts.line,
    )
    return Alarm(finding, ends)


def _waiting_elsewhere(statuses: Statuses) -> list[int]:
    """Where all wait, in operations that are not all known. Ranks in a round of the guard's are about to be let go."""
    places = [(status.whereabouts.line, status.place) for status in statuses.values()]
    calls = [status.whereabouts.collective for status in statuses.values()]
    known = all(call and call.operation and call.group for call in calls)
    if known or _is_broken(statuses) or any(status.round for status in statuses.values()):
        return []
    return [list(statuses)[index] for index in ranks.odd_ranks(places)]


def _evidence(statuses: Statuses, calls: Calls) -> dict[str, str]:
    waiting = waiting_ranks(statuses)
    lines = {rank: _where(status, calls.get(rank), rank in waiting) for rank, status in statuses.items()}
    if not calls and any(len(status.enqueued) > 1 for status in statuses.values()):
        for rank, others in awaited_ranks(statuses).items():
            lines[rank] = f"behind {ranks.named(sorted(others))}: {lines[rank]}"
    return ranks.evidence(lines)


def _where(status: RankStatus, call: IssuedCollective | None, waits: bool) -> str:
    if not status.stage:
        return "never heard from"
    place = f"{status.stage}, epoch {status.training.epoch}, batch {max(status.batch, 0)}, in {status.place}"
    if status.state or status.silent > 1:
        state = {"dead": "dead", "stopped": "frozen"}.get(status.state, "silent")
        return f"{'has left' if status.gone else state}; last seen in {place}"
    line = status.whereabouts.line
    if call is None:
        doing = _doing(status, waits)
    elif call.line and call.line == line:
        doing = f"waits in {call.operation} {call.shapes}"
    else:
        doing = f"issued {call.operation} {call.shapes}".strip() + (f" at {call.line}" if call.line else "")
        place = f"now in {place}"
    return f"{doing.strip()}; {place}" + (f", at {line}" if line else "")


def _doing(status: RankStatus, waits: bool) -> str:
    if status.round:
        return "waits for the others"
    if pending := status.whereabouts.collective:
        return f"waits in {pending.operation or 'a collective'} {pending.shapes}"
    return "its collective failed" if status.ending == "broken" else "waits" if waits else "busy"
