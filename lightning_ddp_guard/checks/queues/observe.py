"""Compares buffers and attributes by digest. One that differs is watched, to see how a step writes and reads it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import WeakSet

from torch import Tensor, nn

from lightning_ddp_guard.checks.queues import state, uses, writes
from lightning_ddp_guard.checks.queues.judges import DifferedAtTheStart, HeldState, ListDigests, Suspect, WatchThese
from lightning_ddp_guard.checks.queues.rules import RankLocalState, UngatheredQueue
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import BackwardStarts, ModelWrapped, Point, TrainingStep, WatchedBatchStarts
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.engine.observer import ALL_STAGES, Context, Observer
from lightning_ddp_guard.taps import attributes, ddp, fingerprint, source
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives

MAX_SNAPSHOT_BYTES = 8 << 20  # further suspects wait for their turn
_has_run: WeakSet[nn.Module] = WeakSet()  # models whose attributes may hold an earlier stage's outputs


class HeldTensors(Observer):
    rules = (UngatheredQueue, RankLocalState)
    among = "data"
    no_evidence = "no training batch was audited"
    stages = ALL_STAGES
    needs_replicas = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._fresh = self.job.model not in _has_run and self.job.stage == "fit"
        _has_run.add(self.job.model)
        self._suspects: Sequence[str] = ()
        self._settled: set[str] = set()  # reported, or found harmless
        self._start = DifferedAtTheStart({})
        self._snapshots: dict[str, writes.Snapshot | None] = {}  # None for one that does not exist yet
        self._watched: Counter[str] = Counter()  # steps, by suspect
        self._read: dict[str, set[int]] = {}  # the batches whose step read it
        self._combined_bytes: set[int] = set()  # of what the step gathered or summed
        self._rows: dict[str, list[Tensor]] = {}  # of attributes, from before the step
        self._in_loss: set[str] = set()
        self._totals: dict[str, bool] = {}
        self._step_taps = self.batch_taps.nested()
        self.listen(ModelWrapped, self._model_wrapped)
        self.listen(WatchedBatchStarts, self._watch)

    def _model_wrapped(self, _: ModelWrapped) -> None:
        if self.job.uses_local_sgd:
            raise Unavailable("ranks differ by design under local SGD")

    def _watch(self, _: WatchedBatchStarts) -> None:
        if self._suspects:
            self._take_snapshots()
            self._combined_bytes = set()
            ddp.after_buffer_broadcast(self.batch_taps, self.job.ddp, self._take_snapshots)
            tap_collectives(self.batch_taps, self._note_collective)
            self.listen(TrainingStep, self._watch_reads, self.batch_taps)
            self.listen(BackwardStarts, self._search_the_loss, self.batch_taps)

    def _take_snapshots(self) -> None:
        self._snapshots = {}
        held, room, taken = state.held_state(self.job.model), MAX_SNAPSHOT_BYTES, dict[str, writes.Snapshot | None]()
        for name in sorted(self._suspects, key=self._watched.__getitem__):
            if room > 0:
                taken[name] = snapshot = writes.Snapshot(held[name].tensor) if name in held else None
                room -= snapshot.nbytes if snapshot else 0
        self._snapshots = taken

    def _watch_reads(self, step: TrainingStep) -> None:
        self._step_taps.remove()
        if not step.done:
            held = state.held_state(self.job.model)
            owners = {name: held[name].owner for name in self._suspects if name in held and not held[name].is_buffer}
            attributes.tap_reads(self._step_taps, owners, self._note_read)
            self._rows = {name: uses.telling_rows(held[name].tensor) for name in owners if name not in self._in_loss}

    def _search_the_loss(self, backward: BackwardStarts) -> None:
        self._in_loss |= {name for name, rows in self._rows.items() if uses.reach_the_loss(rows, backward.loss)}

    def _note_read(self, name: str) -> None:
        self._read.setdefault(name, set()).add(self.progress.count)

    def _note_collective(self, call: Collective) -> None:
        if call.given is not None and call.operation in ("all_gather", "all_reduce", "all_to_all"):
            self._combined_bytes.add(call.given.numel() * call.given.element_size())

    def observe(self, point: Point) -> Iterator[HeldState]:
        at_start = point is Point.SETUP and self._fresh
        if not at_start and point is not Point.BATCH:
            return
        held = {name: h for name, h in state.held_state(self.job.model).items() if name not in self._settled}
        if at_start:
            held = {name: h for name, h in held.items() if not h.is_buffer and not state.counts_ranks(h.tensor)}
        values = fingerprint.digests([h.tensor for h in held.values()])
        self._digests = {name: (f"{value:x}", str(h.tensor.shape)) for (name, h), value in zip(held.items(), values)}
        snapshots, self._snapshots = self._snapshots, {}
        self._watched.update(snapshots.keys())
        self._latest = HeldState(
            fingerprint.combine(self._digests.items()),
            at_start,
            self._suspects,
            {name: self._describe(name, held[name], before) for name, before in snapshots.items() if name in held},
            overwritten=ddp.broadcasts_buffers(self.job),
            batch_sizes=self.progress.batch_sizes,
        )
        yield self._latest

    def _describe(self, name: str, held: state.Held, before: writes.Snapshot | None) -> Suspect:
        tensor = held.tensor.detach()
        if held.is_buffer and name not in self._totals:
            owners = {id(owner): owner for owner in (held.owner, self.job.model, *self.job.helpers)}
            self._totals[name] = uses.is_summed_total(name.rpartition(".")[2], owners.values())
        return Suspect(
            before.write_that_gave(tensor, self.progress.batch_sizes) if before else writes.describe("all", tensor),
            is_buffer=held.is_buffer,
            dimensions=tensor.dim(),
            libraries=held.libraries,
            combined=tensor.nbytes in self._combined_bytes and tensor.numel() > 1,
            steps_watched=self._watched[name],
            steps_read=len(self._read.get(name, ())),
            in_loss=name in self._in_loss,
            summed_total=self._totals.get(name, False),
        )

    def locate(self, finding: Finding) -> Line | None:
        return source.later_write(self.job.model, finding.subject) or source.creation(self.job.model, finding.subject)

    def hear(self, message: Message | Memo) -> Iterator[HeldState]:
        if isinstance(message, ListDigests):
            yield replace(self._latest, digests=self._digests if self.rank in message.ranks else {}, start=self._start)
        elif isinstance(message, DifferedAtTheStart):
            self._start = message
        elif isinstance(message, WatchThese):
            self._suspects = message.suspects
            self._settled.update(message.settled)
