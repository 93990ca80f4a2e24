"""Writing this rank's status to the store, and reading the others'."""

import itertools
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from torch.distributed import Store

from lightning_ddp_guard.core.job import Job, team_of
from lightning_ddp_guard.core.status import Notice, Progress, RaisedError, RankStatus, Whereabouts
from lightning_ddp_guard.core.topology import key_of
from lightning_ddp_guard.peers import codec
from lightning_ddp_guard.peers.channel import after
from lightning_ddp_guard.peers.connection import GaveUp, StoreConnection, StoreLost
from lightning_ddp_guard.peers.whereabouts import process_state, this_process, whereabouts
from lightning_ddp_guard.taps import collective_log

Answer = TypeVar("Answer")
SECONDS_FOR_THE_FIRST_BEAT = 60
_stages = itertools.count()  # a rank may begin its next stage while rank 0 is still in this one


class Heartbeat:
    """Made on the main thread. After that only the watchdog's thread calls it."""

    def __init__(self, connection: StoreConnection, job: Job, progress: Progress, hang_timeout: float) -> None:
        self._connection, self._job, self.progress = connection, job, progress
        self.rank, self.world_size = job.topology.rank, job.topology.world_size
        self.hang_timeout = hang_timeout
        self.collectives = collective_log.CollectiveLog()
        # These go out with the next beat.
        self.notices: list[Notice] = []
        self.error: RaisedError | None = None
        self.gone = False
        self.checks_off = ""
        self.dead_neighbours: list[int] = []

        self.own = RankStatus(run=uuid.uuid4().hex[:12])
        self.seen: dict[int, RankStatus] = {}
        self.store_lost = False
        self.finishing = False  # the stage's last rounds have come, so a rank that is gone may just be done
        self._main = threading.get_ident()
        self._stage = next(_stages)
        self._clock = time.monotonic()
        self._elapsed = self._idle = 0.0
        self._signs_of_life: tuple[int, object, object] = (-1, None, None)
        self._whereabouts: Whereabouts | None = None

    def key(self, rank: int) -> str:
        return f"ddp_guard/status/{self._stage}/{rank}"

    @property
    def period(self) -> float:
        """Rank 0 reads every status, so large jobs beat more slowly."""
        return max(0.05, min(max(0.25, self.world_size / 256), 5, self.hang_timeout / 8))

    @property
    def patience(self) -> float:
        """How long a rank must stand still to count as waiting."""
        return max(min(2, self.hang_timeout * 0.6), 3 * self.period)

    def beat(self, confirm_within: float | None = None) -> None:
        """The first status must arrive, or the guard would seem absent; so must the last, or the rank dead."""
        now, progress, enqueued = time.monotonic(), self.progress, self.collectives.enqueued()
        # A gap means that this process was suspended, probably with all the others.
        self._elapsed, self._clock = min(now - self._clock, 2 * self.period + 1), now
        self._note_progress(enqueued)
        in_round, wait = progress.round
        self.own = RankStatus(
            stage=progress.stage,
            team=key_of(team_of(self._job, "loop")),
            place=progress.place,
            batch=progress.batch,
            training=progress.training,
            backwards=progress.backwards,
            round=in_round,
            wait=wait,
            clue=progress.clue,
            ending=progress.ending,
            enqueued=enqueued,
            idle=round(self._idle, 2),
            whereabouts=self._whereabouts or Whereabouts(),
            error=self.error,
            terminating=self._job.terminating,
            gone=self.gone,
            checks_off=self.checks_off,
            dead_neighbours=self.dead_neighbours,
            beat=self.own.beat + 1,
            process=this_process(),
            run=self.own.run,
            notices=tuple(self.notices),
        )
        key, text = self.key(self.rank), codec.encode(self.own)

        def write(store: Store) -> None:
            store.set(key, text)
            if confirm_within:
                store.check([key])  # a write alone does not wait for the store

        self._ask(write, confirm_within or 0.5)

    def _note_progress(self, enqueued: dict[str, int]) -> None:
        # Collectives count too: a Tuner or a user's own loop makes progress without any hook.
        before, tick = self._signs_of_life, self.progress.tick
        moved = (tick, enqueued) != before[:2]
        on_gloo = None if moved else collective_log.gloo_counts()
        self._signs_of_life = tick, enqueued, on_gloo
        if moved or before[2] not in (None, on_gloo):
            self._idle, self._whereabouts = 0.0, None
            return
        self._idle += self._elapsed
        if self._idle >= 0.7 * self.patience or self.progress.ending == "broken":
            self._whereabouts = whereabouts(self._main, self.collectives, self._whereabouts)

    def read(self, ranks: Sequence[int]) -> dict[int, RankStatus]:
        """With this rank's own. One that has not changed, or could not be read, has been silent that much longer."""
        keys = [self.key(rank) for rank in ranks]
        texts = self._ask(lambda store: store.multi_get(keys) if store.check(keys) else None)
        for index, rank in enumerate(ranks):
            before = self.seen.get(rank, RankStatus())
            status = codec.decode(texts[index], RankStatus) if texts else before
            fresh = (status.beat, status.run) != (before.beat, before.run)
            self.seen[rank] = status if fresh else self._silent(status, before.silent + self._elapsed)
        return {rank: self.seen[rank] for rank in ranks} | {self.rank: self.own}

    def _silent(self, status: RankStatus, seconds: float) -> RankStatus:
        state = "" if status.gone else process_state(*status.process)
        if self.finishing and status.stage and (state == "dead" or self.store_lost):
            return replace(status, silent=seconds, state="", gone=True)
        return replace(status, silent=seconds, state=state)

    def _ask(self, request: Callable[[Store], Answer], seconds: float = 0.5) -> Answer | None:
        try:
            return self._connection.ask(request, after(max(self.period, seconds)))
        except StoreLost:
            self.store_lost = True
        except GaveUp:
            pass
        return None
