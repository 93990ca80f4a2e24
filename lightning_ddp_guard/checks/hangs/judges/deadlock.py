"""Proof that ranks of one group have issued different collectives, and the call that is to blame."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.status import IssuedCollective, RankStatus, awaited_ranks

Calls = dict[int, IssuedCollective]  # by rank
FROM_DDP = "DDP's own collective"
FROM_A_LAYER = "a sharded layer's own collective"


def mismatched_calls(statuses: Mapping[int, RankStatus]) -> Calls:
    """The first collectives that do not pair up, of ranks that stand still. Empty where none is known."""
    groups = sorted({group for status in statuses.values() for group in status.whereabouts.issued})
    found = (_first_mismatch(statuses, group) for group in groups)
    return next(filter(None, found), None) or _blocked_apart(statuses)


def _first_mismatch(statuses: Mapping[int, RankStatus], group: str) -> Calls:
    """Collectives pair by their number, whether or not a host waits in them."""
    logs = {rank: log for rank, status in statuses.items() if (log := status.whereabouts.issued.get(group))}
    by_number = {rank: {call.number: call for call in log[1:]} for rank, log in logs.items()}
    for number in sorted({number for calls in by_number.values() for number in calls}):
        known = [rank for rank, log in logs.items() if log[0].number < number <= statuses[rank].enqueued.get(group, 0)]
        calls = {rank: by_number[rank].get(number) for rank in known}
        if len({call and (call.operation, call.shapes) for call in calls.values()}) > 1:
            return {rank: call or _from_ddp(statuses[rank], group, number) for rank, call in calls.items()}
    return {}


def _from_ddp(status: RankStatus, group: str, number: int) -> IssuedCollective:
    """No Python code issued it. Only gloo tells what it is."""
    pending = status.whereabouts.collective
    if pending and pending.operation and pending.group == group:
        return IssuedCollective(number, pending.operation, pending.shapes, status.whereabouts.line)
    return IssuedCollective(number, FROM_DDP, "for gradients or buffers", None)


def _blocked_apart(statuses: Mapping[int, RankStatus]) -> Calls:
    by_group: dict[str, Calls] = {}
    for rank, status in sorted(statuses.items()):
        if (call := status.whereabouts.collective) and call.operation and call.group and not status.round:
            issued = IssuedCollective(0, call.operation, call.shapes, status.whereabouts.line)
            by_group.setdefault(call.group, {})[rank] = issued
    return next((calls for calls in by_group.values() if len({call[:3] for call in calls.values()}) > 1), {})


def waiting_circle(statuses: Mapping[int, RankStatus]) -> list[int]:
    """Ranks that are blocked, each in a collective of one group that the next has not come to. Empty for none."""
    blocked = {rank for rank, status in statuses.items() if status.waits and not status.round}
    awaited = {rank: others for rank, others in awaited_ranks(statuses).items() if rank in blocked}
    if not all(others <= blocked for others in awaited.values()):
        return []  # a rank that waits for no one may be all that holds them up
    while free := [rank for rank, others in awaited.items() if others.isdisjoint(awaited)]:
        awaited = {rank: others for rank, others in awaited.items() if rank not in free}
    path = [min(awaited)] if awaited else []
    while path and path[-1] not in path[:-1]:
        path.append(min(awaited[path[-1]] & awaited.keys()))
    return path[path.index(path[-1]) : -1] if path else []


def lone_call(statuses: Mapping[int, RankStatus], calls: Calls) -> Calls:
    """The call of the user's that some ranks alone made, by rank. Empty where none stands out.

    It may have paired with a collective of its kind, so that the mismatch showed only later, at an innocent line.
    """
    last = max(call.number for call in calls.values())
    logs = _logs_around(statuses, calls)
    lines = {rank: {str(call.line) for call in log} for rank, log in logs.items()}
    by_number = [{call.number: (rank, call) for call in log[1:]} for rank, log in logs.items()]
    known_from = max((log[0].number for log in logs.values()), default=last)
    for number in sorted({number for issued in by_number for number in issued if known_from < number < last}):
        paired = dict(issued[number] for issued in by_number if number in issued)
        lone = _unlike(paired, lines)
        if 0 < len(lone) < len(logs):  # else each branch of a condition has a call of its own
            return _of_the_fewest(lone)
    here = {rank: {str(call.line)} for rank, call in calls.items()}
    return _of_the_fewest(_unlike(calls, lines) or _unlike(calls, here))


def _logs_around(statuses: Mapping[int, RankStatus], calls: Calls) -> dict[int, Sequence[IssuedCollective]]:
    issued = {rank: statuses[rank].whereabouts.issued for rank in calls}
    group = next((name for rank, call in calls.items() for name, log in issued[rank].items() if call in log), "")
    return {rank: logs[group] for rank, logs in issued.items() if group in logs}


def _unlike(calls: Calls, lines: Mapping[int, set[str]]) -> Calls:
    """Those from a line of the user's that some rank lacks. A backward pass is what the others are meant to be in."""
    return {
        rank: call
        for rank, call in calls.items()
        if call.line and not call.line.starts_the_loop and "backward" not in call.line.callee
        if any(str(call.line) not in theirs for theirs in lines.values())
    }


def _of_the_fewest(calls: Calls) -> Calls:
    groups = ranks.groups({rank: str(call.line) for rank, call in calls.items()}).values()
    return {rank: calls[rank] for rank in min(groups, key=lambda group: (len(group), group), default=())}
