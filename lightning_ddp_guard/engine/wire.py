"""What a rank hands in at a round, and what rank 0 publishes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.record import PORTABLE, Frozen, Portable, RecordOf
from lightning_ddp_guard.engine.observer import Announcement
from lightning_ddp_guard.engine.roster import Failure
from lightning_ddp_guard.peers import codec
from lightning_ddp_guard.report.live import Mark


class Packed(NamedTuple):
    """A record from an observer or a repair, or a message to one."""

    owner: str
    kind: str
    subject: str
    team: str  # the key of the ranks that it is compared among, or is meant for
    text: str  # left encoded, so that what many ranks send alike is decoded once

    @classmethod
    def of(cls, owner: str, team: str, value: Portable) -> "Packed":
        subject = value.subject if isinstance(value, RecordOf) else ""
        return cls(owner, type(value).__name__, subject, team, codec.encode(value))

    def unpack(self) -> Portable:
        return codec.decode(self.text, PORTABLE[self.kind])


class Envelope(Frozen):
    records: Sequence[Packed]
    failures: Mapping[str, Failure]
    announcements: Sequence[Announcement]
    last_audit: tuple[str, float]  # its point, and the seconds that it took
    epoch: int
    step: int


class Verdict(Frozen):
    findings: Sequence[Finding]
    marks: Sequence[Mark]
    fatal: Sequence[Finding]
    messages: Sequence[Packed]
    dismissed: Sequence[str]
    goes_on: bool  # another round follows at once
    interval: int
    audits_next_batch: bool
    folder_is_slow: bool
