"""The samples that the ranks were given, against each other."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field, replace

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.judges.layout import are_sharded
from lightning_ddp_guard.checks.sampling.judges.pairs import CHANCE, Pairs, chance_if_honest, pairs_of
from lightning_ddp_guard.checks.sampling.judges.randomness import Drawn, is_shared
from lightning_ddp_guard.checks.sampling.rules import DuplicatedData, OverlappingShards
from lightning_ddp_guard.checks.sampling.shape import Shape
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Memo, RecordOf
from lightning_ddp_guard.core.wording import Wording

MIN_DISTINCT = 8
MIN_SHARE = 0.2  # of the samples, at the end of an epoch; less is padding or a few honest duplicates
KEPT_EPOCHS = 8

Keys = Sequence[int | None]


class LoaderPast(Memo):
    loader: str = ""
    same_dataset: bool = False  # an index was seen to mean the same on two ranks
    pairs: Mapping[str, Mapping[int, Pairs]] = field(default_factory=dict)  # by kind of key, then by epoch


class Samples(RecordOf):
    """Three columns about some samples of one epoch. Its first `head` samples come first."""

    shape: Shape
    epoch: int
    head: int
    indices: Keys
    contents: Keys
    tags: Keys  # labels and ids, which augmentation leaves alone
    progress: float = 1.0
    shuffled: bool = True
    seeds: str = ""
    seeded_by_hand: bool = False  # and not by the framework's global seed
    permutation: str = ""  # a digest of what a wrapped sampler listed
    replacement: bool = False
    each_once: bool = False  # torch's own sampler makes each pass, without replacement
    workers_repeat: bool = False
    loader_drew: Drawn = None
    past: LoaderPast = LoaderPast()


@judges(Samples, DuplicatedData, OverlappingShards)
def judge_samples(seen: Sequence[Samples], settings: Settings) -> Outcomes:
    name, shape = seen[0].subject, seen[0].shape
    if not all(len(set(zip(samples.indices, samples.contents))) > 1 for samples in seen):
        yield from map(Undecided, (DuplicatedData, OverlappingShards))
    if repeating := [rank for rank, samples in enumerate(seen) if samples.workers_repeat]:
        yield findings.duplicated_across_workers(name, shape.workers, repeating)
    if shape.repeats_on_purpose:
        return
    # Matching labels could come from a generator that the ranks share.
    tags_count = is_shared([samples.loader_drew for samples in seen]) is False
    same_dataset = _same_dataset(seen, tags_count)
    past = replace(seen[0].past, loader=name, same_dataset=bool(same_dataset))
    yield past
    if lines := _duplicated(seen, same_dataset, tags_count):
        yield findings.duplicated_across_ranks(name, lines, findings.how_to_shard(shape, settings.words))
    else:
        yield from _judge_overlap(seen, same_dataset, past, settings.words)


def _same_dataset(seen: Sequence[Samples], tags_count: bool) -> bool | None:
    if not ranks.agree(samples.shape.size for samples in seen):
        return False
    if all(samples.shape.items for samples in seen):
        return ranks.agree(samples.shape.items for samples in seen)
    by_contents = _indices_mean_the_same(seen, [samples.contents for samples in seen], needed=4)
    by_tags = tags_count and _indices_mean_the_same(seen, [samples.tags for samples in seen], needed=16)
    return seen[0].past.same_dataset or by_contents or by_tags or None


def _indices_mean_the_same(seen: Sequence[Samples], values: Sequence[Keys], needed: int) -> bool:
    """An index that two ranks drew shows that."""
    firsts: dict[int, tuple[int, int]] = {}
    agreements = []
    for rank, samples in enumerate(seen):
        for index, value in zip(samples.indices, values[rank]):
            if index is not None and value is not None and firsts.setdefault(index, (rank, value))[0] != rank:
                agreements.append(value if firsts[index][1] == value else None)
    alike = [value for value in agreements if value is not None]
    return len(alike) >= max(needed, 0.95 * len(agreements)) and len(set(alike)) > 1


def _duplicated(seen: Sequence[Samples], same_dataset: bool | None, tags_count: bool) -> dict[int, str] | None:
    if lines := twins([samples.contents[: samples.head] for samples in seen], MIN_DISTINCT):
        return lines
    if seen[0].shape.stream or None in seen[0].indices:
        enough = tags_count and min(samples.head for samples in seen) >= 24
        return (twins([samples.tags[: samples.head] for samples in seen], 2) if enough else None) or same_sets(seen)
    if not same_dataset:
        return None
    whole = dict.fromkeys(range(len(seen)), "goes through the whole dataset") if _all_get_everything(seen) else None
    return twins([samples.indices[: samples.head] for samples in seen], MIN_DISTINCT) or whole


def _all_get_everything(seen: Sequence[Samples]) -> bool:
    size = seen[0].shape.size or 0
    whole = all((samples.shape.share or 0) > 0.9 * size for samples in seen)
    once = not any(samples.replacement or len(set(samples.indices)) < len(samples.indices) for samples in seen)
    return (
        whole and once and size >= 2 * MIN_DISTINCT and (seen[0].each_once or seen[0].progress >= min(0.5, 512 / size))
    )


def twins(heads: Sequence[Keys], distinct: int) -> dict[int, str] | None:
    """Evidence by rank, where most ranks have the same head as another."""
    length = min(map(len, heads))
    groups = ranks.groups([tuple(head[:length]) for head in heads])
    alike = [
        group for head, group in groups.items() if len(group) > 1 and None not in head and len(set(head)) >= distinct
    ]
    if 2 * sum(map(len, alike)) <= len(heads):
        return None
    return {rank: f"the same first {length} samples as {ranks.named(group[:1])}" for group in alike for rank in group}


def same_sets(seen: Sequence[Samples]) -> dict[int, str] | None:
    """Streams that go through the same samples, each in its own order."""
    counts = Counter(value for samples in seen for value in set(samples.contents) if value is not None)
    once = all(len(set(samples.contents)) >= 0.95 * len(samples.contents) for samples in seen)
    everywhere = sum(count == len(seen) for count in counts.values())
    if once and everywhere >= max(4 * MIN_DISTINCT, 0.75 * len(seen[0].contents)):
        return dict.fromkeys(range(len(seen)), "the same samples, in an order of its own")
    return None


def _cause(seen: Sequence[Samples]) -> str:
    if not ranks.agree(samples.seeds for samples in seen):
        return "own seeds" if any(samples.seeded_by_hand for samples in seen) else "seeds"
    return "unknown" if ranks.agree(samples.permutation for samples in seen) else "generators"


def _judge_overlap(seen: Sequence[Samples], same_dataset: bool | None, past: LoaderPast, words: Wording) -> Outcomes:
    if any(samples.replacement for samples in seen):
        return
    if seen[0].shape.injected and not ranks.agree(samples.shape.size for samples in seen):
        yield Undecided(OverlappingShards, "the ranks' datasets differ in length")
        return
    first, cause, pairs = seen[0], _cause(seen), pairs_of([samples.indices for samples in seen])
    is_certain = bool(same_dataset) and cause in ("seeds", "own seeds") and all(samples.seeds for samples in seen)
    if is_certain or (cause != "unknown" and pairs.across >= 3 and same_dataset is not False):
        yield findings.overlapping_shards(first.subject, cause, pairs.across, _count(seen), words)
    elif not same_dataset:  # else equal contents under two indices are honest duplicates
        pairs = pairs_of([samples.contents for samples in seen], skip_neighbours=not _are_shuffled(seen))
        yield from _judge_by_chance(seen, "contents", pairs, past, words)
    elif first.shape.share is None or are_sharded([samples.shape for samples in seen]):
        yield from _judge_by_chance(seen, "indices", pairs, past, words)


def _judge_by_chance(seen: Sequence[Samples], kind: str, pairs: Pairs, past: LoaderPast, words: Wording) -> Outcomes:
    first = seen[0]
    epoch = first.epoch if _are_shuffled(seen) and not first.shape.stream else 0  # only shuffles are independent
    epochs = dict(sorted({**past.pairs.get(kind, {}), epoch: pairs}.items())[-KEPT_EPOCHS:])
    yield replace(past, pairs={**past.pairs, kind: epochs})
    sizeable = 2 * pairs.across >= MIN_SHARE * _count(seen) * min(samples.progress for samples in seen)
    if sizeable and chance_if_honest(list(epochs.values())) < CHANCE:
        yield findings.overlapping_shards(first.subject, _cause(seen), pairs.across, _count(seen), words)


def _are_shuffled(seen: Sequence[Samples]) -> bool:
    return all(samples.shuffled for samples in seen)


def _count(seen: Sequence[Samples]) -> int:
    return sum(len(samples.indices) for samples in seen)
