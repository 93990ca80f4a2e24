"""What can be told from how the ranks' loaders are made, without waiting for their samples."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.judges.pairs import CHANCE
from lightning_ddp_guard.checks.sampling.rules import DroppedSamples, OverriddenSampler
from lightning_ddp_guard.checks.sampling.shape import Shape
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Frozen, Question, Record, RecordOf

MIN_EXPECTED = 16  # items that two samples would share, if their datasets held the same


class WrappedSampler(Frozen):
    name: str
    length: int
    picked: Sequence[int]  # those of its indices that one stride divides


class Layout(RecordOf):
    shape: Shape
    wrapped: WrappedSampler | None = None
    inner_share: int | None = None  # of a DistributedSampler whose batches are dealt out to the ranks again


class ShowItems(Question):
    loader: str
    asked: Sequence[int]


class SampledItems(RecordOf):
    shape: Shape
    named: bool
    ids: Sequence[int]  # empty on ranks that were not asked


def are_sharded(shapes: Sequence[Shape]) -> bool:
    return all(shape.share and shape.share <= 0.75 * (shape.size or 0) for shape in shapes)


@judges(Layout, DroppedSamples)
def judge_layout(records: Sequence[Layout], settings: Settings) -> Outcomes:
    name, shapes = records[0].subject, [record.shape for record in records]
    wrapped = [record.wrapped for record in records if record.wrapped]
    digests = [shape.items for shape in shapes]
    if shapes[0].stream:
        yield Undecided(DroppedSamples)
    elif len(wrapped) == len(records) and _are_shares(wrapped, shapes[0].size or 1):
        yield findings.dropped_samples(name, wrapped[0].name, [w.length for w in wrapped], shapes, settings.words)
    elif all(inner := [record.inner_share or 0 for record in records]):
        yield findings.dropped_samples(name, "DistributedSampler", inner, shapes, settings.words)
    elif all(digests) and are_sharded(shapes) and not ranks.agree(digests):
        yield ShowItems(name, ranks.one_of_each(digests))


def _are_shares(wrapped: Sequence[WrappedSampler], size: int) -> bool:
    """Whether the wrapped samplers' lists are too disjoint for independent draws."""
    picked, world = [set(sampler.picked) for sampler in wrapped], len(wrapped)
    total = sum(map(len, picked))
    shared = total - len(set[int]().union(*picked))
    density = wrapped[0].length / size
    expected = total - total / (density * world) * (1 - (1 - min(density, 1)) ** world) if density else 0
    return expected >= -math.log(CHANCE) / 2 and shared <= min(world, expected / 8) and density <= 0.75


@judges(SampledItems, DroppedSamples)
def judge_items(records: Sequence[SampledItems], settings: Settings) -> Outcomes:
    name, shapes = records[0].subject, [record.shape for record in records]
    relations = {relation(*pair) for pair in itertools.combinations([r for r in records if r.ids], 2)}
    if relations == {"reordered"}:
        yield findings.overlapping_shards(name, "listing", 0, 0, settings.words)
    elif relations == {"disjoint"} and shapes[0].injected and all(record.named for record in records):
        if len({shape.items for shape in shapes}) == len(shapes):
            yield findings.dropped_samples(name, "dataset", [s.size or 0 for s in shapes], shapes, settings.words)


def relation(one: SampledItems, other: SampledItems) -> Literal["reordered", "disjoint", "unknown"]:
    size, shared = max(one.shape.size or 1, other.shape.size or 1), len(set(one.ids) & set(other.ids))
    same_size, expected = one.shape.size == other.shape.size, len(one.ids) * len(other.ids) / size
    if not shared:
        complete = len(one.ids) == one.shape.size and len(one.ids) >= MIN_EXPECTED / 2
        return "disjoint" if complete or expected >= MIN_EXPECTED else "unknown"
    if len(one.ids) == size:
        return "reordered" if sorted(one.ids) == sorted(other.ids) else "unknown"
    in_place = sum(a == b for a, b in zip(one.ids, other.ids))
    as_if_same = expected >= MIN_EXPECTED and abs(shared - expected) <= 4 * math.sqrt(expected)
    return "reordered" if same_size and as_if_same and 2 * in_place < shared else "unknown"


class Override(Frozen):
    loader: str
    change: Literal["batch", "samples", "order", "wrapped"]
    sampler: str
    detail: str


class PreparedLoaders(Record):
    overrides: Sequence[Override]


@judges(PreparedLoaders, OverriddenSampler)
def judge_overrides(records: Sequence[PreparedLoaders], settings: Settings) -> Outcomes:
    """Rank 0 has looked closest, so its word counts."""
    for found in {override.loader: override for r in reversed(records) for override in r.overrides}.values():
        yield findings.overridden_sampler(found.loader, found.change, found.sampler, found.detail)
