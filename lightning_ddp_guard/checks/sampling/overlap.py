"""Judges the ranks' samples against each other. Pure: records in, findings out."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_ddp_guard.checks.sampling import rules
from lightning_ddp_guard.checks.sampling.tracker import Samples
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding

CHANCE = 1e-7
MIN_DISTINCT = 8
MIN_SHARE = 0.2  # of the samples, at the end of an epoch; less is padding or a few honest duplicates


@dataclass(frozen=True)
class Pairs:
    """Keys that came exactly twice, and the chance that such a pair falls on two ranks."""

    across: int = 0
    within: int = 0
    chance_across: float = 0.0


def pairs_of(keys: Sequence[Sequence[Hashable | None]], skip_neighbours: bool = False) -> Pairs:
    places: dict[Hashable, list[tuple[int, int]]] = {}
    for rank, own in enumerate(keys):
        for position, key in enumerate(own):
            if key is not None:
                places.setdefault(key, []).append((rank, position))
    twice = [found for found in places.values() if len(found) == 2]
    if skip_neighbours:  # duplicates that lie side by side in unshuffled data are always dealt to two ranks
        twice = [(a, b) for a, b in twice if abs(a[1] - b[1]) > 1]  # type: ignore[misc]
    sizes = [sum(key is not None for key in own) for own in keys]
    all_pairs = sum(sizes) * (sum(sizes) - 1)
    across = sum(a[0] != b[0] for a, b in twice)
    return Pairs(across, len(twice) - across, 1 - sum(n * (n - 1) for n in sizes) / all_pairs if all_pairs else 0)


def chance_if_honest(epochs: Sequence[Pairs]) -> float:
    """The binomial chance of as many pairs across ranks, if pairs fell anywhere."""
    across, total = sum(p.across for p in epochs), sum(p.across + p.within for p in epochs)
    each = max((p.chance_across for p in epochs), default=0)
    if not total or not 0 < each < 1 or across <= each * total:
        return 1.0
    logs = (
        math.lgamma(total + 1) - math.lgamma(k + 1) - math.lgamma(total - k + 1)
        + k * math.log(each) + (total - k) * math.log1p(-each)
        for k in range(across, total + 1)
    )  # fmt: skip
    return sum(map(math.exp, logs))


def _twins(heads: list[tuple[Any, ...]], distinct: int) -> dict[int, str] | None:
    """Evidence by rank, where most ranks have the same head as another."""
    length = min(map(len, heads))
    groups = ranks.groups([head[:length] for head in heads])
    twins = [
        group for head, group in groups.items() if len(group) > 1 and None not in head and len(set(head)) >= distinct
    ]
    if 2 * sum(map(len, twins)) <= len(heads):
        return None
    return {rank: f"the same first {length} samples as rank {group[0]}" for group in twins for rank in group}


@dataclass
class LoaderJudge:
    name: str
    layouts: list[dict[str, Any]]
    _pairs: dict[str, dict[int, Pairs]] = field(default_factory=dict)  # by kind of key, then by epoch
    _same_dataset: bool | None = None

    def __post_init__(self) -> None:
        members = [layout.get("members") for layout in self.layouts]
        self._known = [m for m in members if m and m["by_content"]] if all(members) else []
        if not ranks.agree(layout.get("size") for layout in self.layouts):
            self._same_dataset = False
        elif len(self._known) == len(members):
            self._same_dataset = ranks.agree(m["order"] for m in self._known)

    def _is_sharded(self) -> bool:
        return all(layout.get("share") and layout["share"] <= 0.75 * layout["size"] for layout in self.layouts)

    def judge_layout(self) -> Iterator[Finding]:
        first, known = self.layouts[0], self._known
        kept = [layout.get("share") or 0 for layout in self.layouts]
        if all(layout.get("source") for layout in self.layouts) and _are_shares(self.layouts):
            yield rules.dropped_samples(
                self.name, first["source"]["name"], [a["source"]["length"] for a in self.layouts], kept
            )
        elif len(known) == len(self.layouts) and self._is_sharded() and not ranks.agree(m["order"] for m in known):
            samples = [item for m in known for item in m["sample"]]
            if ranks.agree(m["items"] for m in known):
                yield rules.overlapping_shards(self.name, "listing", 0, 0)
            elif (
                first["injected"]
                and all(m["named"] for m in known)
                and len(set(samples)) == len(samples) >= 2 * MIN_DISTINCT
            ):
                yield rules.dropped_samples(self.name, "dataset", [layout["size"] for layout in self.layouts], kept)

    def judge_samples(self, seen: list[Samples], tags_count: bool) -> Iterator[Finding]:
        """`tags_count` is False where matching labels could come from a generator that the ranks share."""
        first = self.layouts[0]
        if repeating := [rank for rank, samples in enumerate(seen) if samples["workers_repeat"]]:
            yield rules.duplicated_across_workers(self.name, first["workers"], repeating)
        if first["repeats"]:
            return
        self._learn_dataset(seen, tags_count)
        if lines := self._duplicated(seen, tags_count):
            yield rules.duplicated_across_ranks(self.name, lines, first["stream"])
        elif finding := self._overlapping(seen):
            yield finding

    def _learn_dataset(self, seen: list[Samples], tags_count: bool) -> None:
        """An index that two ranks drew shows whether it means the same to both."""
        for column, needed in (("contents", 4), ("tags", 16 if tags_count else math.inf)):
            firsts: dict[int, tuple[int, Any]] = {}
            agreements = []
            for rank, samples in enumerate(seen if self._same_dataset is None else ()):
                for index, value in zip(samples["indices"], samples[column]):  # type: ignore[literal-required]
                    if index is not None and value is not None and firsts.setdefault(index, (rank, value))[0] != rank:
                        agreements.append(value if firsts[index][1] == value else None)
            alike = [value for value in agreements if value is not None]
            if len(alike) >= max(needed, 0.95 * len(agreements)) and len(set(alike)) > 1:
                self._same_dataset = True

    def _duplicated(self, seen: list[Samples], tags_count: bool) -> dict[int, str] | None:
        def heads(column: str) -> list[tuple[Any, ...]]:
            return [tuple(samples[column][: samples["head"]]) for samples in seen]  # type: ignore[literal-required]

        if lines := _twins(heads("contents"), MIN_DISTINCT):
            return lines
        if self.layouts[0]["stream"] or None in seen[0]["indices"]:
            return (
                _twins(heads("tags"), 2) if tags_count and min(s["head"] for s in seen) >= 24 else None
            ) or _same_sets(seen)
        if not self._same_dataset:
            return None
        whole = all((layout.get("share") or 0) > 0.9 * layout["size"] for layout in self.layouts)
        once = not any(s["replacement"] or len(set(s["indices"])) < len(s["indices"]) for s in seen)
        if (
            whole
            and once
            and self.layouts[0]["size"] >= 2 * MIN_DISTINCT
            and seen[0]["progress"] >= min(0.5, 512 / self.layouts[0]["size"])
        ):
            return _twins(heads("indices"), MIN_DISTINCT) or dict.fromkeys(
                range(len(seen)), "goes through the whole dataset"
            )
        return _twins(heads("indices"), MIN_DISTINCT)

    def _overlapping(self, seen: list[Samples]) -> Finding | None:
        sampled, shuffled = sum(len(s["indices"]) for s in seen), all(s["shuffled"] for s in seen)
        plans = [s["plan"].partition("/") for s in seen]
        cause = (
            "seeds" if not ranks.agree(p[0] for p in plans) else "generators" if not ranks.agree(plans) else "unknown"
        )
        by_index = pairs_of([s["indices"] for s in seen])
        replacement = any(s["replacement"] for s in seen)
        if cause != "unknown" and by_index.across >= 3 and self._same_dataset is not False and not replacement:
            return rules.overlapping_shards(self.name, cause, by_index.across, sampled)
        kinds = {"contents": pairs_of([s["contents"] for s in seen], skip_neighbours=not shuffled)}
        if self._same_dataset:  # then equal contents under two indices are honest duplicates
            kinds = {"indices": by_index} if self._is_sharded() or self.layouts[0].get("share") is None else {}
        for kind, pairs in kinds.items():
            epochs = self._pairs.setdefault(kind, {})
            epochs[seen[0]["epoch"] if shuffled and not self.layouts[0]["stream"] else 0] = (
                pairs  # only shuffles are independent
            )
            for old in sorted(epochs)[:-8]:
                del epochs[old]
            sizeable = 2 * pairs.across >= MIN_SHARE * sampled * min(s["progress"] for s in seen)
            if sizeable and not replacement and chance_if_honest(list(epochs.values())) < CHANCE:
                return rules.overlapping_shards(self.name, cause, pairs.across, sampled)
        return None


def _same_sets(seen: list[Samples]) -> dict[int, str] | None:
    """Streams that go through the same samples, each in its own order."""
    counts = Counter(value for samples in seen for value in set(samples["contents"]) if value is not None)
    once = all(len(set(samples["contents"])) >= 0.95 * len(samples["contents"]) for samples in seen)
    everywhere = sum(count == len(seen) for count in counts.values())
    if once and everywhere >= max(4 * MIN_DISTINCT, 0.75 * len(seen[0]["contents"])):
        return dict.fromkeys(range(len(seen)), "the same samples, in an order of its own")
    return None


def _are_shares(layouts: list[dict[str, Any]]) -> bool:
    """Whether the wrapped samplers' lists are too disjoint for independent draws."""
    picked = [set(layout["source"]["picked"] or ()) for layout in layouts]
    total = sum(map(len, picked))
    shared = total - len(set().union(*picked))
    density = layouts[0]["source"]["length"] / layouts[0]["size"]
    expected = total - total / (density * len(layouts)) * (1 - (1 - min(density, 1)) ** len(layouts)) if density else 0
    return expected >= -math.log(CHANCE) / 2 and shared <= min(len(layouts), expected / 8) and density <= 0.75
