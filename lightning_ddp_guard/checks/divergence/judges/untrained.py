"""Whether an optimizer holds tensors that the model has replaced."""

from collections.abc import Sequence

from lightning_ddp_guard.checks.divergence import rules
from lightning_ddp_guard.checks.divergence.rules import UntrainedParameters
from lightning_ddp_guard.core.judge import Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Record


class StaleTensors(Record):
    stale: int = 0  # in an optimizer, outside the model, and without a gradient
    names: Sequence[str] = ()  # the first of the model's that had a gradient, and stood still
    count: int = 0
    sharded: bool = False


@judges(StaleTensors, UntrainedParameters)
def judge_stale(records: Sequence[StaleTensors], settings: Settings) -> Outcomes:
    if found := next((record for record in records if record.names), None):
        yield rules.untrained_parameters(found.names, found.count, found.stale, found.sharded)
