"""Which ranks' backward passes left parameters without a gradient."""

from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.rules import UnusedParameters
from lightning_ddp_guard.core.judge import Alarm, Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.core.status import Clue, RankStatus, waiting_ranks

UNUSED = "unused-parameters"  # the round in which such a rank waits


class AwaitedGradients(Record):
    parameters: Clue


@judges(AwaitedGradients, UnusedParameters)
def judge_awaited(records: Sequence[AwaitedGradients], settings: Settings) -> Outcomes:
    if lacking := {rank: record.parameters for rank, record in enumerate(records) if record.parameters.names}:
        yield rules.unused_parameters(lacking, (), settings.words)


def judge_lone_unused(statuses: Mapping[int, RankStatus], settings: Settings) -> Alarm | None:
    """One rank's word is proof. It is taken once the others stand still, since they may lack some too."""
    lacking = {rank: status for rank, status in statuses.items() if status.round.startswith(UNUSED) and status.idle}
    if not lacking:
        return None
    at = min(status.backwards for status in lacking.values())
    others = [rank for rank, status in statuses.items() if rank not in lacking and status.backwards >= at]
    elsewhere = (rank for rank in others if statuses[rank].idle and not statuses[rank].round.startswith(UNUSED))
    if waiting_ranks(statuses).isdisjoint(elsewhere):
        return None
    return Alarm(rules.unused_parameters({rank: s.clue for rank, s in lacking.items()}, others, settings.words))
