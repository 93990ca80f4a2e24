"""Sorts the tensors that differ between ranks by how a step wrote them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from lightning_ddp_guard.checks.queues import rules
from lightning_ddp_guard.checks.queues.rules import RankLocalState, UngatheredQueue
from lightning_ddp_guard.checks.queues.settings import QueueSettings
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import LookAgain, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Frozen, Memo, Message, Question, Record
from lightning_ddp_guard.core.text import words_of

MAX_SUSPECTS = 16
STEPS_TO_BE_READ = 2  # once may be a preview
STEPS_TO_WAIT_FOR_A_READ = 8
_QUEUE_WORDS = {"queue", "bank", "memory", "negatives", "fifo"}
Pattern = Literal["none", "rows", "shift", "growth", "all"]
Kind = Literal["queue", "drifting", "constant", "harmless", "unknown"]
Version = tuple[str, str]  # a tensor's digest and shape


class Write(Frozen):
    pattern: Pattern
    rows: int
    digest: str  # of what was written
    values: Sequence[float] = ()  # a few of those, to tell rounding from a difference
    precision: float = 0


class Suspect(Frozen):
    write: Write
    is_buffer: bool
    dimensions: int = 2
    libraries: Sequence[str] = ()
    combined: bool = False  # the step gathered or summed a tensor of its size
    steps_watched: int = 1
    steps_read: int = 0
    in_loss: bool = False  # rows that an earlier step left are part of the loss
    summed_total: bool = False  # the code adds to it, and sums it over the ranks wherever it reads it


class DifferedAtTheStart(Memo):
    evidence: Mapping[str, dict[str, str]]  # by attribute


class HeldState(Record):
    digest: str
    at_start: bool
    suspects: Sequence[str]
    watched: Mapping[str, Suspect]
    overwritten: bool  # by DDP's broadcast of buffers
    batch_sizes: Sequence[int]
    # In answer to `ListDigests`:
    digests: Mapping[str, Version] | None = None
    start: DifferedAtTheStart = DifferedAtTheStart({})


class ListDigests(Question):
    ranks: Sequence[int]


class WatchThese(Message):
    suspects: Sequence[str]
    settled: Sequence[str] = ()


@judges(HeldState, UngatheredQueue, RankLocalState)
def judge_state(records: Sequence[HeldState], settings: Settings) -> Outcomes:
    first, digests = records[0], [record.digest for record in records]
    if first.digests is None and not ranks.agree(digests):
        yield ListDigests(ranks.one_of_each(digests))
        return
    apart = _apart(records)
    if first.at_start or not set(apart) <= set(first.suspects):
        yield from map(Undecided, (UngatheredQueue, RankLocalState))
    if not first.at_start:
        yield from _judge_step(apart, records, settings)
    elif names := list(apart)[: 4 * MAX_SUSPECTS]:
        yield DifferedAtTheStart({name: _numbered(apart[name]) for name in names})
        yield from (WatchThese(names[:MAX_SUSPECTS]), LookAgain())


def _apart(records: Sequence[HeldState]) -> dict[str, list[Version | None]]:
    """Each rank's version of the tensors that differ; None for a rank unlike any that was asked."""
    tables = {record.digest: record.digests for record in records if record.digests}
    names = [name for name in next(iter(tables.values()), {}) if all(name in table for table in tables.values())]
    differing = [name for name in names if not ranks.agree(table[name] for table in tables.values())]
    return {name: [tables[r.digest][name] if r.digest in tables else None for r in records] for name in differing}


def _numbered(versions: Sequence[Version | None]) -> dict[str, str]:
    numbers = {version: number for number, version in enumerate(ranks.groups(versions), 1)}
    return ranks.evidence([f"version {numbers[version]}" for version in versions])


def _judge_step(
    apart: Mapping[str, list[Version | None]], records: Sequence[HeldState], settings: Settings
) -> Outcomes:
    first, names = records[0], defaultdict[Kind, list[str]](list)
    for name, versions in apart.items():
        same_shape = ranks.agree(version[1] for version in versions if version)
        names[_kind(name, same_shape, records, settings.own(QueueSettings) or QueueSettings())].append(name)
    yield from _findings(names, records, settings)
    settled = [name for name in apart if name not in names["unknown"]]
    suspects = [name for name in dict.fromkeys([*names["unknown"], *first.suspects]) if name not in settled]
    if settled or suspects[:MAX_SUSPECTS] != list(first.suspects):
        yield WatchThese(suspects[:MAX_SUSPECTS], settled)
    if set(suspects[:MAX_SUSPECTS]) - set(first.suspects):
        yield LookAgain()


def _findings(names: Mapping[Kind, list[str]], records: Sequence[HeldState], settings: Settings) -> Outcomes:
    first = records[0]
    if constant := [name for name in names["constant"] if settings.considers(RankLocalState, name)]:
        yield rules.differing_attributes(constant, first.start.evidence[constant[0]])
    for name in names["queue"]:
        keys, queue = [record.watched[name].write.rows for record in records], first.watched[name]
        yield rules.ungathered_queue(name, keys, first.overwritten and queue.is_buffer, queue.libraries)
    # A queue's pointer or labels, which are whole numbers, are part of that one fault.
    owners = {name.rpartition(".")[0] for name in names["queue"]}
    drifting = [n for n in names["drifting"] if n.rpartition(".")[0] not in owners or first.watched[n].write.precision]
    if drifting := [name for name in drifting if settings.considers(RankLocalState, name)]:
        yield rules.drifting_buffers(drifting, len(records), first.overwritten, first.watched[drifting[0]].summed_total)


def _kind(name: str, same_shape: bool, records: Sequence[HeldState], named: QueueSettings) -> Kind:
    first, seen = records[0], [record.watched[name] for record in records if name in record.watched]
    if len(seen) < len(records):
        return "unknown"
    writes, lost = [suspect.write for suspect in seen], first.overwritten and seen[0].is_buffer
    if _are_alike(writes):  # shared keys over a start that differed, or rounding
        return "unknown"
    if not lost and all(suspect.combined or suspect.summed_total for suspect in seen):
        return "harmless"
    drifts = seen[0].is_buffer and same_shape
    if all(write.pattern == "none" for write in writes):
        # Where nothing overwrites it, a buffer stays as an earlier step left it.
        return _by_reads(seen) if name in first.start.evidence else "drifting" if drifts and not lost else "harmless"
    if named.names(name) or (not seen[0].summed_total and _is_queue(name, seen, first.batch_sizes)):
        return "queue"
    return "drifting" if drifts else "harmless"


def _are_alike(writes: Sequence[Write]) -> bool:
    if ranks.agree(write.digest for write in writes):
        return True
    if not writes[0].values or not ranks.agree(len(write.values) for write in writes):
        return False
    columns = list(zip(*(write.values for write in writes)))
    scale = max(abs(value) for column in columns for value in column)
    return scale > 0 and all(max(column) - min(column) <= 4 * writes[0].precision * scale for column in columns)


def _by_reads(seen: Sequence[Suspect]) -> Kind:
    if all(suspect.steps_read >= STEPS_TO_BE_READ for suspect in seen):
        return "constant"
    return "harmless" if seen[0].steps_watched >= STEPS_TO_WAIT_FOR_A_READ else "unknown"


def _is_queue(name: str, seen: Sequence[Suspect], batch_sizes: Sequence[int]) -> bool:
    named_so, patterns = bool(words_of(name) & _QUEUE_WORDS), {suspect.write.pattern for suspect in seen}
    if not patterns <= {"rows", "shift", "growth"}:
        return False
    if not seen[0].is_buffer:  # outputs that are collected for logging grow, or fill rows
        return named_so or seen[0].in_loss or (patterns == {"shift"} and seen[0].dimensions > 1)
    whole_batches = all(any(suspect.write.rows % size == 0 for size in batch_sizes) for suspect in seen)
    return named_so or "rows" not in patterns or (whole_batches and seen[0].write.rows > 1)
