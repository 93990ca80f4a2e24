"""Whether one rank's own work sets the pace of all."""

from collections.abc import Sequence
from statistics import median_high, median_low

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.rules import SlowRank
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Record

SLOWER_BY = 0.18  # than a typical rank's own time; two cores of a virtual machine differ by up to 16% for seconds
SLOWER_BY_ON_A_BUSY_MACHINE = 0.6  # where cores are shared, one is often slower for a while
BUSY = 0.1  # of its time, a rank waits for a core
LEAST_SHARE = 0.1  # of the job's time
LEAST_MILLISECONDS = 2.0


class Pace(Record):
    """Milliseconds a batch."""

    host: str
    own: Sequence[float]  # the quartiles of its compute, with its loading where that has no workers
    whole: float  # this and the next three are means
    data: float
    compute: float
    waiting: float
    workers: float | None  # what its loader's workers need; 0 where that is not known
    crowding: float  # the share of its time in which it had no core


@judges(Pace, SlowRank)
def judge_paces(records: Sequence[Pace], settings: Settings) -> Outcomes:
    busy = {record.host for record in records if record.crowding > BUSY}
    own, upper = (median_low(record.own[quartile] for record in records) for quartile in (1, 2))
    data, compute = median_low(r.data for r in records), median_low(r.compute for r in records)
    workers, waiting = median_low(r.workers or 0 for r in records), median_high(r.waiting for r in records)
    slow = {}
    for rank, record in enumerate(records):
        margin = SLOWER_BY_ON_A_BUSY_MACHINE if record.host in busy else SLOWER_BY
        steady = record.own[1] - own if record.own[0] > upper and record.own[1] > (1 + margin) * own else 0
        # Of loaders that are all too slow, the slowest by a hair gets all the waiting. It costs only that hair.
        lags = workers and (record.workers or 0) > (1 + margin) * workers
        starved = min(record.data - data, (record.workers or 0) - workers) if lags else 0
        lost = max(steady, starved)
        if lost >= max(LEAST_MILLISECONDS, LEAST_SHARE * record.whole) and waiting - record.waiting >= lost / 2:
            loads = starved > steady or (record.workers is None and record.data - data > record.compute - compute)
            slow[rank] = lost, loads
    heeded = [rank for rank in slow if settings.considers(SlowRank, ranks.named([rank]))]
    if heeded:
        rank = max(heeded, key=slow.__getitem__)
        (lost, loads), record = slow[rank], records[rank]
        lines = {r: _describe(records[r]) for r in heeded} | dict.fromkeys(
            set(range(len(records))) - slow.keys(), f"typically {_times(data, compute, waiting)}"
        )
        yield rules.slow_rank(rank, record.host, loads, lost, min(1, lost / record.whole), lines)


def _times(data: float, compute: float, waiting: float) -> str:
    return f"data {data:,.1f} ms, compute {compute:,.1f} ms, waiting {waiting:,.1f} ms"


def _describe(record: Pace) -> str:
    return f"{_times(record.data, record.compute, record.waiting)}, on {record.host}"
