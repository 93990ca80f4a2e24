"""What a process hands back when its script fails."""

from dataclasses import dataclass

from lightning_ddp_guard.core.line import Line


@dataclass(frozen=True)
class Failure:
    summary: str  # holds no text of the exception, which may quote samples
    details: str = ""
    not_comparable: bool = False
    precision_was_changed: bool = False  # which may be why it failed
    was_cut: bool = False  # it does not expect a loader to end before its length
    needs_ranks: int = 0  # for its mesh
    lost_a_peer: bool = False
    line: Line | None = None
