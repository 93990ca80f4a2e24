"""Whether the ranks hold the same weights. Each answer narrows it down: which tensors, why, and by how much."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypedDict, cast

from lightning_ddp_guard.checks.divergence import rules
from lightning_ddp_guard.checks.divergence.judges.routes import Origin, Route, explain
from lightning_ddp_guard.checks.divergence.judges.tables import differ_by_rounding, differing, for_every_rank
from lightning_ddp_guard.checks.divergence.rules import DivergedOptimizer, DivergedWeights, UnsyncedGradients
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.judge import Outcomes, Section, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Frozen, Memo, Question, Record

MAX_VALUES = 4096  # that the size of the gap is read from
MAX_EXPLAINED = 1000  # tensors whose causes are asked for
KEPT_AUDITS = 24  # on each side of a divergence, for the report's picture


class EarlierAudits(Memo):
    equal_at: int | None = None  # the step
    weights_told: bool = False
    settings_told: bool = False


class Replica(Record):
    weights: str
    settings: str = ""
    step: int = 0
    stepped: bool = False  # an optimizer step was watched
    before_stage: bool = False  # DDP is about to copy rank 0's weights
    rewritten: bool = False  # since the last audit of an earlier stage
    at_start: bool = False  # of training on a mesh
    may_round: bool = False  # nothing averages the team's gradients, and its kernels need not repeat to the bit
    why_no_weights: str = ""  # where the team compares settings alone
    past: EarlierAudits = EarlierAudits()


class ListTables(Question):
    ranks: Sequence[int]


class Tables(Record):
    replica: Replica
    weights: Mapping[str, int] | None = None
    settings: Mapping[str, str | None] | None = None


class ListCauses(Question):
    ranks: Sequence[int]
    names: Sequence[str]
    count: int  # of all tensors that differ


class Cause(Frozen):
    digest: int
    gradients: Sequence[int]  # of the steps that were noted since the last audit
    origin: Origin
    trained: bool
    state: str | None
    size: int  # 0 where its values cannot be read


class Causes(Record):
    replica: Replica
    count: int
    tensors: Mapping[str, Cause] | None = None
    routes: Mapping[str, Sequence[Route]] | None = None  # by tensor, one for each gradient


class ShowValues(Question):
    """Of the first named tensor; digests of blocks, where they are too many."""

    ranks: Sequence[int]
    names: Sequence[str]
    count: int
    size: int
    start: int
    stop: int


class Values(Record):
    replica: Replica
    asked: ShowValues
    values: Sequence[float] = ()
    block_size: int = 0
    blocks: Sequence[int] = ()


@judges(Replica, DivergedWeights, UnsyncedGradients, DivergedOptimizer)
def judge_replicas(records: Sequence[Replica], settings: Settings) -> Outcomes:
    past = records[0].past
    news = [] if past.settings_told else [[record.settings for record in records]]
    news += [] if past.weights_told else [[record.weights for record in records]]
    if asked := [rank for digests in news if not ranks.agree(digests) for rank in ranks.one_of_each(digests)]:
        yield ListTables(asked)
    else:
        yield from _conclude(records, past, diverged=not ranks.agree(record.weights for record in records))


@judges(Tables, DivergedWeights, UnsyncedGradients, DivergedOptimizer)
def judge_tables(records: Sequence[Tables], settings: Settings) -> Outcomes:
    replicas = [record.replica for record in records]
    past, weights = replicas[0].past, [replica.weights for replica in replicas]
    if not past.settings_told and (finding := _settings_differ(records, ranks.agree(weights), settings)):
        past = replace(past, settings_told=True)
        yield from (finding, past)
    asked = ranks.one_of_each(weights)
    # No name differs where some rank only has a tensor more.
    if not past.weights_told and (names := differing({rank: records[rank].weights or {} for rank in asked})):
        yield ListCauses(asked, names[:MAX_EXPLAINED], len(names))
    else:
        yield from _conclude(replicas, past, diverged=past.weights_told and len(asked) > 1)


def _settings_differ(records: Sequence[Tables], weights_agree: bool, settings: Settings) -> Finding | None:
    digests = [record.replica.settings for record in records]
    tables = {rank: records[rank].settings or {} for rank in ranks.one_of_each(digests)}
    shown = {name: [str(table[name]) for table in tables.values()] for name in differing(tables)}
    names = [name for name in shown if not (weights_agree and differ_by_rounding(shown[name]))]
    if not (names := [name for name in names if settings.considers(DivergedOptimizer, name)] or names):
        return None
    return rules.diverged_optimizer(names, for_every_rank(dict(zip(tables, shown[names[0]])), digests), settings.words)


@judges(Causes)
def judge_causes(records: Sequence[Causes], settings: Settings) -> Outcomes:
    weights, past = [record.replica.weights for record in records], records[0].replica.past
    tables = {rank: records[rank].tensors or {} for rank in ranks.one_of_each(weights)}
    first, majority = next(iter(tables.items()))
    names = list(majority)
    states = {rank: {name: cause.state for name, cause in table.items()} for rank, table in tables.items()}
    if unsynced := [name for name in names if _stepped_alone([table[name] for table in tables.values()])]:
        unsynced = [name for name in unsynced if settings.considers(UnsyncedGradients, name)] or unsynced
        causes, routes = [table[unsynced[0]] for table in tables.values()], records[first].routes or {}
        steps = zip(routes.get(unsynced[0], ()), *(cause.gradients for cause in causes))
        route = next((route for route, *gradients in steps if not ranks.agree(gradients)), Route())
        # Such a step showed as optimizer state that differs, and that id still silences it.
        is_stray = route.backward == "unseen" and not route.manual and causes[0].origin == "reducer"
        if not is_stray or settings.considers(DivergedOptimizer, f"the state of {unsynced[0]}"):
            finding = rules.unsynced_gradients(unsynced, weights, *explain(causes[0].origin, route, settings.words))
            yield _allowing_for_rounding(finding, records[0].replica)
    elif not past.settings_told and not records[0].replica.may_round and (apart := differing(states)):
        values = {rank: f"state with digest {str(table[apart[0]])[:8]}" for rank, table in states.items()}
        yield rules.diverged_optimizer(
            [f"the state of {name}" for name in apart], for_every_rank(values, weights), settings.words
        )
    other = next(rank for rank, table in tables.items() if table[names[0]].digest != majority[names[0]].digest)
    size = min(tables[rank][names[0]].size for rank in (first, other))
    yield ShowValues([first, other], names[:3], records[0].count, size, 0, size)


def _stepped_alone(causes: Sequence[Cause]) -> bool:
    gradients = [cause.gradients for cause in causes]
    if all(gradients) and ranks.agree(map(len, gradients)):  # else some rank took a step more, which is the cause
        return not ranks.agree(gradients)
    return all(cause.trained and cause.origin not in ("reducer", "peers") for cause in causes)


def _allowing_for_rounding(finding: Finding, replica: Replica) -> Finding:
    fix = f"if the gap is mere rounding, call torch.use_deterministic_algorithms(True); otherwise {finding.fix}"
    return replace(finding, severity="warning", fix=fix) if replica.may_round else finding


@judges(Values, DivergedWeights, UnsyncedGradients, DivergedOptimizer)
def judge_values(records: Sequence[Values], settings: Settings) -> Outcomes:
    replicas, asked = [record.replica for record in records], records[0].asked
    ours, theirs = (records[rank] for rank in asked.ranks)
    if ours.blocks:
        block = next((index for index, (a, b) in enumerate(zip(ours.blocks, theirs.blocks)) if a != b), 0)
        start = asked.start + block * ours.block_size
        yield replace(asked, start=start, stop=min(asked.stop, start + ours.block_size))
        return
    first, weights = replicas[0], [replica.weights for replica in replicas]
    gap = _gap(ours.values, theirs.values, whole=asked.stop - asked.start == asked.size)
    finding = rules.diverged_weights(asked.names, asked.count, weights, f"{gap} {_when(first)}")
    if first.before_stage and first.rewritten:  # a new head, or a checkpoint that rank 0 alone loaded
        finding = replace(
            finding, severity="info", consequence="Rank 0's were set since the last stage, and will stand."
        )
    elif first.at_start:
        fix = "make the model from one seed on every rank, or load one checkpoint: fully_shard copies no weights"
        finding = replace(finding, fix=fix)
    yield _allowing_for_rounding(finding, first)
    yield from _conclude(replicas, replace(first.past, weights_told=not first.before_stage), diverged=True)


def _gap(ours: Sequence[float], theirs: Sequence[float], whole: bool) -> str:
    gaps = [abs(a - b) for a, b in zip(ours, theirs) if repr(a) != repr(b)]
    largest = max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap, default=0)
    scope = "The first" if whole else "One block of the first"
    return f"{scope} differs in {len(gaps):,} of its {len(ours):,} values, by up to {largest:.3g}." if ours else ""


def _when(replica: Replica) -> str:
    if replica.before_stage:
        return "This stage would now copy rank 0's over the rest."
    if replica.at_start:
        return "They differ before the first step."
    step = replica.past.equal_at
    return "No audit had found them equal." if step is None else f"They were last known equal at step {step}."


def _conclude(replicas: Sequence[Replica], past: EarlierAudits, diverged: bool) -> Outcomes:
    first = replicas[0]
    yield past if diverged else replace(past, equal_at=first.step)
    if first.why_no_weights:
        yield from (Undecided(rule, first.why_no_weights) for rule in (DivergedWeights, UnsyncedGradients))
    elif not all(replica.stepped for replica in replicas):
        yield Undecided(UnsyncedGradients)
    if first.before_stage:
        yield Undecided(DivergedOptimizer)
    elif not first.why_no_weights:
        odd = ranks.odd_ranks([replica.weights for replica in replicas]) if diverged else []
        yield Section(
            "weight_audits", partial(_charted, {"step": first.step, "odd": [*map(list, ranks.spans(odd)[:128])]})
        )


class _Audit(TypedDict):
    step: int
    odd: list[list[int]]  # spans of ranks


def _charted(audit: _Audit, before: object) -> list[_Audit]:
    audits = [old for old in cast(list[_Audit], before or []) if old["step"] != audit["step"] or old["odd"]]
    first = next((index for index, old in enumerate(audits) if old["odd"]), len(audits))
    if not audits or audits[-1]["step"] != audit["step"]:
        audits.append(audit)
    return audits[max(0, first - KEPT_AUDITS) : first + KEPT_AUDITS]
