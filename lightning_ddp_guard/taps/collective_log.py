"""How far each process group has come, and the latest collectives that led there.

On NCCL a collective returns at once, so a host's stack does not tell what its device waits for. Nor is NCCL's Flight
Recorder asked: it may be off, its counters stop under blocking wait, and listing its entries can block.
"""

import functools
import json
from collections import defaultdict, deque
from typing import cast

import torch
import torch.distributed as dist

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.status import IssuedCollective, PendingCollective
from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.collectives import POINT_TO_POINT, Collective, tap_collectives
from lightning_ddp_guard.taps.tap import Taps

KEPT = 128  # for each group; hosts run ahead only until they next read a value
_COUNTING_BACKENDS = ("nccl", "gloo", "xccl")  # a group with several counts the collectives of one alone
_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "reduce")


class CollectiveLog:
    """The main thread writes it, and the watchdog's reads it. Neither touches a device."""

    def __init__(self) -> None:
        self._issued: dict[str, deque[IssuedCollective]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._first: dict[str, int] = {}  # collectives up to this number came before the tap
        self._countable: dict[str, bool] = {}  # not after a send, which some backends count on the two ranks alone

    def attach(self, taps: Taps, lines: set[Line]) -> None:
        """The user's lines that issue one are added to `lines`."""
        self._first, self._lines = self.enqueued(), lines
        self._names = _groups()  # torch's own table, which it keeps up
        tap_collectives(taps, self._note, issued=True)

    def _note(self, call: Collective) -> None:
        """Lightning issues one for every batch, so this is kept short."""
        group = self._names.get(call.group, "")
        if line := stack.calling_line():
            self._lines.add(line)
        if call.operation == POINT_TO_POINT:
            self._countable[group] = False
        elif group and (number := self._count(call.group, group)):
            given = call.given if call.operation in _SAME_SIZE_EVERYWHERE else None
            shapes = "" if given is None else _shapes(given.numel(), given.dtype)
            self._issued[group].append(IssuedCollective(number, call.operation, shapes, line))

    def _count(self, group: dist.ProcessGroup, name: str) -> int | None:
        try:
            if name not in self._countable:
                self._countable.setdefault(name, dist.get_backend(group) in _COUNTING_BACKENDS)
            return group._get_sequence_number_for_group() if self._countable[name] else None  # type: ignore[attr-defined]
        except (AttributeError, RuntimeError, ValueError):  # the group may have been destroyed
            return None

    def enqueued(self) -> dict[str, int]:
        counts = {name: self._count(group, name) for group, name in _groups().copy().items()}
        return {name: count for name, count in counts.items() if count is not None}

    def issued(self) -> dict[str, list[IssuedCollective]]:
        """Each list begins with an entry without an operation, up to which nothing is known."""
        found = {}
        for group in self.enqueued():
            entries = list(self._issued.get(group, deque()).copy())
            unknown = entries[0].number - 1 if len(entries) == KEPT else self._first.get(group, 0)
            found[group] = [IssuedCollective(unknown, "", "", None), *entries]
        return found


def _groups() -> dict[dist.ProcessGroup, str]:
    return cast("dict[dist.ProcessGroup, str]", dist.distributed_c10d._world.pg_names)


@functools.lru_cache(256)
def _shapes(size: int, dtype: torch.dtype) -> str:
    return f"of {size:,} x {str(dtype).removeprefix('torch.')}"


def _gloo_recorder(entries: bool) -> str:
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    return dump(entries, True) if dump else "{}"


def gloo_counts() -> dict[str, tuple[int, int]]:
    """Collectives begun and finished in each gloo group. Empty without Flight Recorder."""
    return {
        group: (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for group, status in json.loads(_gloo_recorder(entries=False)).get("pg_status", {}).items()
    }


def unfinished_on_gloo() -> PendingCollective | None:
    """The oldest one. Listing the entries takes tens of milliseconds."""
    if any(begun > finished for begun, finished in gloo_counts().values()):
        for entry in json.loads(_gloo_recorder(entries=True)).get("entries", []):
            if not entry["retired"]:
                operation = entry["profiling_name"].partition(":")[2]
                same_everywhere = operation in ("all_reduce", "broadcast", "all_gather")
                shapes = str(entry["input_sizes"])[:60] if same_everywhere else ""
                return PendingCollective(entry["process_group"][0], "" if entry.get("is_p2p") else operation, shapes)
    return None
