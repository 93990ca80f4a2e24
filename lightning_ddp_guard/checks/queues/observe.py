"""Compares buffers by digest. One that differs is copied before the next step, to see how it is written."""

from typing import Any, TypedDict
from weakref import WeakSet

from torch import Tensor

from lightning_ddp_guard.checks.queues import rules, state
from lightning_ddp_guard.checks.queues.rules import RankLocalState, UngatheredQueue
from lightning_ddp_guard.checks.queues.settings import QueueSettings
from lightning_ddp_guard.checks.queues.state import Write
from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.compat.patches import Patches, Unavailable
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.text import words_of
from lightning_ddp_guard.runtime import fingerprint
from lightning_ddp_guard.runtime.check import BATCH, SETUP, Ask, Check, Judgement, Passed, Tell

MAX_SUSPECTS = 16
_QUEUE_WORDS = {"queue", "bank", "memory", "negatives", "fifo"}
_has_run: WeakSet[Any] = WeakSet()  # models whose attributes may hold an earlier stage's outputs


class Record(TypedDict):
    digest: str
    writes: dict[str, Write]  # of the suspects


class SharedState(Check):
    rules = (UngatheredQueue, RankLocalState)
    no_evidence = "no training batch was audited"
    stages = ("fit", "validate", "test", "predict")
    needs_replicas = True

    def attach(self) -> None:
        self.settings = self.settings or QueueSettings()
        self._fresh = self.run.module not in _has_run and self.run.stage == "fit"
        _has_run.add(self.run.module)
        self._digests: dict[str, str] = {}
        self._suspects: list[str] = []
        self._settled: set[str] = set()  # reported, or found harmless
        self._before: dict[str, Tensor] = {}
        self._from_the_start: dict[str, list[str]] = {}  # on rank 0: attributes, with each rank's digest

    def model_wrapped(self) -> None:
        if ddp.uses_local_sgd(self.run.trainer):
            raise Unavailable("ranks differ by design under local SGD")

    def watch(self, patches: Patches) -> None:
        if self._suspects:
            self._copy_suspects()
            ddp.after_buffer_broadcast(self.run.trainer, patches, self.run.shielded(self, self._copy_suspects))

    def _copy_suspects(self) -> None:
        held = state.held_state(self.run.module)
        self._before = {name: held[name].tensor.detach().clone() for name in self._suspects if name in held}

    def observe(self, point: str) -> Record | None:
        if point != BATCH and not (point == SETUP and self._fresh):
            return None
        held = {name: h for name, h in state.held_state(self.run.module).items() if name not in self._settled}
        if point == SETUP:
            held = {name: h for name, h in held.items() if not h.is_buffer and not state.counts_ranks(h.tensor)}
        values = fingerprint.digests([h.tensor for h in held.values()])
        self._digests = {name: f"{value:x} {tuple(h.tensor.shape)}" for (name, h), value in zip(held.items(), values)}
        before, self._before = self._before, {}
        writes = {
            name: state.describe_write(before.get(name), held[name].tensor.detach(), self.run.batch_sizes)
            for name in self._suspects
            if name in held
        }
        return {"digest": fingerprint.combine(self._digests.items()), "writes": writes}

    def answer(self, asked: list[int]) -> dict[str, str] | None:
        return self._digests if self.run.rank in asked else None

    def hear(self, message: dict[str, list[str]]) -> None:
        if set(message["suspects"]) - set(self._suspects):
            self.run.schedule.audit_next_batch()
        self._suspects = message["suspects"]
        self._settled.update(message["settled"])

    def judge(self, point: str, records: list[Record]) -> Judgement:
        apart: dict[str, list[str]] = {}
        digests = [record["digest"] for record in records]
        if not ranks.agree(digests):
            asked = [group[0] for group in ranks.groups(digests).values()][:4]
            answers = yield Ask(asked)
            tables = {digests[rank]: answers[rank] for rank in asked}
            for name in answers[asked[0]]:
                values = [table.get(name) for table in tables.values()]
                if None not in values and not ranks.agree(values):
                    apart[name] = [tables[d][name] if d in tables else "other" for d in digests]
        if point == SETUP:
            self._from_the_start = apart
        else:
            yield from self._judge_step(apart, records)

    def _judge_step(self, apart: dict[str, list[str]], records: list[Record]) -> Judgement:
        held, overwritten = state.held_state(self.run.module), ddp.broadcasts_buffers(self.run.trainer)
        queues, drifting, constant, harmless, waiting = (list[str]() for _ in range(5))
        for name in apart:
            writes = [record["writes"][name] for record in records if name in record["writes"]]
            same_shape = ranks.agree(d.partition(" ")[2] for d in apart[name] if d != "other")
            if len(writes) < len(records):
                waiting.append(name)
            elif all(write["shape"] == "none" for write in writes):
                # Where nothing overwrites it, a buffer stays as an earlier step left it.
                stale = held[name].is_buffer and same_shape and not overwritten
                (constant if name in self._from_the_start else drifting if stale else harmless).append(name)
            elif ranks.agree(write["digest"] for write in writes):
                waiting.append(name)  # shared keys, over a start that differed
            elif self._is_queue(name, held[name], writes):
                queues.append(name)
            else:
                (drifting if held[name].is_buffer and same_shape else harmless).append(name)
        if names := [name for name in constant if self.considers(RankLocalState, name)]:
            yield rules.differing_attributes(names, self._from_the_start[names[0]])
        yield from self._report(queues, drifting, records)
        settled = [*queues, *drifting, *harmless, *constant]
        suspects = [name for name in dict.fromkeys([*waiting, *self._suspects]) if name not in settled]
        if settled or suspects[:MAX_SUSPECTS] != self._suspects:
            yield Tell({"suspects": suspects[:MAX_SUSPECTS], "settled": settled})
        if set(waiting) <= set(self._suspects):
            yield from map(Passed, self.rules)

    def _is_queue(self, name: str, held: state.Held, writes: list[Write]) -> bool:
        if self.settings.names(name):
            return True
        named_so = bool(words_of(name) & _QUEUE_WORDS)
        shapes = {write["shape"] for write in writes}
        if not shapes <= {"rows", "shift", "growth"}:
            return False
        if not held.is_buffer:  # outputs that are collected for logging grow, or fill rows
            return named_so or (shapes == {"shift"} and held.tensor.dim() > 1)
        whole_batches = all(any(w["rows"] % size == 0 for size in self.run.batch_sizes) for w in writes)
        return named_so or "rows" not in shapes or (whole_batches and writes[0]["rows"] > 1)

    def _report(self, queues: list[str], drifting: list[str], records: list[Record]) -> Judgement:
        held, overwritten = state.held_state(self.run.module), ddp.broadcasts_buffers(self.run.trainer)
        for name in queues:
            keys = [record["writes"][name]["rows"] for record in records]
            yield rules.ungathered_queue(name, keys, overwritten and held[name].is_buffer, held[name].libraries)
        # A queue's pointer or labels are part of that one fault.
        owners = {name.rpartition(".")[0] for name in queues}
        drifting = [n for n in drifting if n.rpartition(".")[0] not in owners or held[n].tensor.is_floating_point()]
        if drifting := [name for name in drifting if self.considers(RankLocalState, name)]:
            yield rules.drifting_buffers(drifting, len(records), overwritten)
