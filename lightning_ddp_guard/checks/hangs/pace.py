"""Times a few batches now and then, and splits each into this rank's own work and its waits for the others."""

import itertools
import socket
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_ddp_guard.checks.hangs.judges.pace import Pace
from lightning_ddp_guard.checks.hangs.rules import DATA, SlowRank
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import autograd, stopwatch
from lightning_ddp_guard.taps.collectives import tap_collectives
from lightning_ddp_guard.taps.stopwatch import Moment

FIRST_TIMED = 4  # earlier batches compile, and fill caches
IN_A_ROW = 8  # a loader's workers deliver in bursts
NEEDED, KEPT = 24, 40  # batches
SECONDS_APART = 1.5  # from one row's start to the next, once enough are timed
MAX_MARKS = 512  # in a batch
Phase = Literal["data", "compute", "waiting", "other"]  # logging, checkpoints and evaluations are "other"
_Marks = list[tuple[Moment | None, Phase]]


class _Batch(NamedTuple):
    """In milliseconds."""

    whole: float
    data: float
    compute: float
    waiting: float


class Timings(Observer):
    rules = (SlowRank,)
    among = "model"
    no_evidence = f"fewer than {NEEDED} batches were timed"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        topology = self.job.topology
        if topology.batch_lines or (topology.why_no_replicas and self.job.device.type != "cpu" and not self.job.ddp):
            raise Unavailable("the layers wait for other ranks where that cannot be timed")
        self._queue = stopwatch.RunQueue()
        self._now, self._workers = stopwatch.stopwatch(self.job.device, self._queue), stopwatch.WorkerPace(self.taps)
        self._row_taps, self._pass_taps = self.taps.nested(), self.taps.nested()
        self._marks: _Marks = []
        self._timed: deque[_Marks | _Batch] = deque(maxlen=KEPT)
        self._phase: Phase = "other"
        self._waits = self._left_in_row = 0
        self._row_began = self._next_row = self._row_queued = self._crowding = 0.0
        self.listen(events.BatchStarts, self._batch_starts)
        self.listen(events.BatchesEnded, self._end_row)
        self.listen(events.EvaluationStarts, self._end_row)

    def _batch_starts(self, _: events.BatchStarts) -> None:
        if self._left_in_row:
            self._left_in_row -= 1
            self._mark("other")
            self._timed.extend([self._marks] if len(self._marks) < MAX_MARKS else [])
            self._marks = self._marks[-1:]
            if not self._left_in_row and len(self._timed) < NEEDED:
                self._left_in_row = IN_A_ROW
            elif not self._left_in_row:
                self._end_row()
        elif time.monotonic() > self._next_row and self.progress.count >= FIRST_TIMED:
            self._begin_row()

    def _begin_row(self) -> None:
        taps, self._left_in_row, self._waits = self._row_taps, IN_A_ROW, 0
        self._row_began, self._row_queued = time.monotonic(), self._queue.seconds()
        self.listen(events.BatchIsAwaited, lambda event: self._mark("other" if event.done else "data"), taps)
        self.listen(events.TrainingStep, self._step, taps)
        self.listen(events.BackwardStarts, self._backward_starts, taps)
        self.listen(events.BackwardEnds, lambda _: self._mark("other"), taps)
        # NCCL's waits lie in the call, on the device; gloo's in `wait`.
        tap_collectives(taps, self._wait_begins)
        tap_collectives(taps, self._wait_ends, issued=True)
        for owner, name in ((dist.Work, "wait"), (DistributedDataParallel, "_distributed_broadcast_coalesced")):
            taps.before(owner, name, self._wait_begins, in_compiled_code=False)
            taps.after(owner, name, self._wait_ends)
        self._mark("other")

    def _end_row(self, _: object = None) -> None:
        if self._marks:
            queued = (self._queue.seconds() - self._row_queued) / (time.monotonic() - self._row_began)
            self._crowding = max(queued, 0.7 * self._crowding)
            is_early = len(self._timed) < NEEDED and self.progress.count < 4 * NEEDED
            self._next_row = self._row_began + (0 if is_early else SECONDS_APART)
        self._left_in_row, self._marks = 0, []
        self._row_taps.remove()
        self._pass_taps.remove()

    def _mark(self, phase: Phase | None = None) -> None:
        self._phase = phase or self._phase
        if len(self._marks) < MAX_MARKS:
            self._marks.append((self._now(), "waiting" if self._waits else self._phase))

    def _step(self, step: events.TrainingStep) -> None:
        self._mark("other" if step.done else "compute")

    def _wait_begins(self, *_: object, **__: object) -> None:
        self._waits += 1
        self._mark()

    def _wait_ends(self, *_: object, **__: object) -> None:
        self._waits = max(0, self._waits - 1)
        self._mark()

    def _backward_starts(self, backward: events.BackwardStarts) -> None:
        """DDP waits for the others in a callback at the end of the pass. One that is queued first runs before it."""
        self._pass_taps.remove()
        if (root := backward.loss.grad_fn) is not None:
            own_part_ends = self._pass_taps.add(lambda: self._mark("waiting"))
            self._pass_taps.hook(
                root.register_prehook, lambda _: autograd.when_backward_ends(own_part_ends), in_compiled_code=False
            )
            self._mark("compute")

    def observe(self, point: Point) -> Iterator[Pace]:
        if point not in (Point.BATCH, Point.EPOCH_END, Point.FIT_END) or len(self._timed) < NEEDED:
            return
        self._timed = deque(filter(None, map(_read, self._timed)), maxlen=KEPT)
        read = (batch for batch in self._timed if isinstance(batch, _Batch))
        batches = sorted(read, key=lambda batch: batch.whole - sum(batch[1:]))[:-2]  # those may hold a checkpoint
        if len(batches) < NEEDED - 4:
            return
        pace = self._workers_pace()
        own = statistics.quantiles(batch.compute + batch.data * (pace is None) for batch in batches)
        mean = _Batch(*(round(statistics.fmean(column), 2) for column in zip(*batches)))
        yield Pace(socket.gethostname(), [round(q, 2) for q in own], *mean, pace, round(self._crowding, 2))

    def _workers_pace(self) -> float | None:
        """Milliseconds from one batch to the next, at best. None without workers; 0 where it is not known."""
        try:
            loaders = [one for one in self.job.training_loaders() if isinstance(one, DataLoader) and one.num_workers]
        except Unavailable:
            return None
        return max((round(1000 * self._workers.of(one.dataset) / one.num_workers, 2) for one in loaders), default=None)

    def locate(self, finding: Finding) -> Line | None:
        return self.job.line_of("training loaders" if DATA in finding.message else "step")


def _read(timed: _Marks | _Batch) -> _Marks | _Batch | None:
    """Marks that the device has not reached stay as they are."""
    if isinstance(timed, _Batch):
        return timed
    marks = [(moment, phase) for moment, phase in timed if moment is not None]
    if len(marks) < len(timed):
        return None
    if not all(moment.query() for moment, _ in marks):
        return timed
    spent = dict.fromkeys(get_args(Phase), 0.0)
    for (moment, phase), (later, _) in itertools.pairwise(marks):
        spent[phase] += moment.elapsed_time(later)
    return _Batch(sum(spent.values()), spent["data"], spent["compute"], spent["waiting"])
