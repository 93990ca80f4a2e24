"""The collectives that Python code issues. The taps are on the process group, so no import style escapes them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.taps.tap import Taps

POINT_TO_POINT = "send or receive"
# Each method of a process group, with its operation and the place of the tensors that this rank gives.
_METHODS = {
    "allgather": ("all_gather", 1),
    "_allgather_base": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "allreduce": ("all_reduce", 0),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "gather": ("gather", 1),
    "scatter": ("scatter", 0),
    "reduce_scatter": ("reduce_scatter", 0),
    "_reduce_scatter_base": ("reduce_scatter", 0),
    "reduce_scatter_single": ("reduce_scatter", 0),
    "alltoall": ("all_to_all", 1),
    "alltoall_base": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
    "barrier": ("barrier", None),
    "send": (POINT_TO_POINT, 0),
    "recv": (POINT_TO_POINT, 0),
    "recv_anysource": (POINT_TO_POINT, 0),
}


class Collective(NamedTuple):
    group: dist.ProcessGroup
    operation: str
    given: Tensor | None
    outputs: object

    def received(self) -> Sequence[Tensor]:
        """What an all-gather gets from the other ranks, once it has finished."""
        parts = self.outputs
        if self.operation != "all_gather" or self.given is None:
            return []
        if isinstance(parts, Tensor):
            parts = parts.detach().view(self.group.size(), *self.given.shape).unbind() if parts.is_contiguous() else ()
        elif isinstance(parts, Sequence) and parts and not isinstance(parts[0], Tensor):
            parts = parts[0]
        listed = parts if isinstance(parts, Sequence) else ()
        return [part for rank, part in enumerate(listed) if rank != self.group.rank()]


def tap_collectives(taps: Taps, note: Callable[[Collective], None], issued: bool = False) -> None:
    """Tell `note` of each collective before it is issued or, with `issued`, after."""

    def called(operation: str, place: int | None, group: dist.ProcessGroup, /, *args: object, **_: object) -> None:
        given = args[place] if place is not None and place < len(args) else None
        given = given[0] if isinstance(given, (list, tuple)) and given else given
        note(Collective(group, operation, given if isinstance(given, Tensor) else None, args[0] if args else None))

    for name, (operation, place) in _METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            (taps.after if issued else taps.before)(
                dist.ProcessGroup, name, functools.partial(called, operation, place)
            )
