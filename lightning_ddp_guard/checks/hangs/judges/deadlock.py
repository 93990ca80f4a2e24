"""Proof that ranks of one group have issued different collectives."""

from collections.abc import Mapping

from lightning_ddp_guard.core.status import IssuedCollective, RankStatus

Calls = dict[int, IssuedCollective]  # by rank
FROM_DDP = "DDP's own collective"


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
