"""Whether tensor-parallel peers work on the same input."""

import math
from collections.abc import Sequence

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.rules import MismatchedBatches
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Frozen, Record

ROUNDING = 0.03  # of an input's length. Earlier layers may run other kernels on each peer, in 16 bits.


class Sketch(Frozen):
    shape: Sequence[int]
    digest: str  # of whole numbers
    sums: Sequence[float] = ()  # of floats
    norm: float = 0.0

    def is_like(self, other: "Sketch") -> bool:
        same_kind = (self.shape, self.digest) == (other.shape, other.digest)
        return same_kind and math.dist(self.sums, other.sums) <= ROUNDING * max(self.norm, other.norm)


class PeerInput(Record):
    batch: str  # a digest; empty where it is not known
    given: Sketch | None = None  # None in a compiled model
    from_weights: bool = False
    line: Line | None = None


@judges(PeerInput, MismatchedBatches)
def judge_inputs(records: Sequence[PeerInput], settings: Settings) -> Outcomes:
    first, loaded = records[0], [record.batch for record in records]
    sketches = [record.given for record in records if record.given]
    if len(sketches) < len(records):
        if not all(loaded):
            yield Undecided(MismatchedBatches, "the model is compiled, and its batches cannot be read")
        elif not ranks.agree(loaded):
            yield findings.mismatched_batches(loaded, settings.words)
    elif all(map(sketches[0].is_like, sketches)):
        return
    elif not ranks.agree(loaded):
        yield findings.mismatched_batches(loaded, settings.words)
    elif first.from_weights:  # which may differ themselves, and that is another rule's to say
        yield Undecided(MismatchedBatches, "the batches agree, and earlier layers make other inputs of them")
    else:
        kinds = [next(place for place, other in enumerate(sketches) if other.is_like(own)) for own in sketches]
        yield findings.mismatched_inputs(kinds, first.line, settings.words)
