"""Whether an evaluation or a prediction covers each sample once, and generates each one once."""

from collections.abc import Sequence

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.judges.randomness import Drawn, is_shared
from lightning_ddp_guard.checks.sampling.judges.samples import MIN_DISTINCT, Samples, same_sets, twins
from lightning_ddp_guard.checks.sampling.rules import DroppedSamples, DuplicatedData, SharedRandomness
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Frozen, Record, RecordOf


class KeptSamples(RecordOf):
    kept: int
    size: int  # of the set
    sharded: bool
    by_loader: bool  # its drop_last leaves some out
    by_sampler: bool


@judges(KeptSamples, DroppedSamples)
def judge_kept(records: Sequence[KeptSamples], settings: Settings) -> Outcomes:
    first, kept = records[0], [record.kept for record in records]
    missing = first.size - sum(kept) if first.sharded else max(record.size - record.kept for record in records)
    owners = [
        name
        for name, drops in (("DataLoader", any(r.by_loader for r in records)), ("DistributedSampler", first.by_sampler))
        if drops
    ]
    if missing > 0 and owners:
        yield findings.dropped_from_evaluation(first.subject, missing, first.size, kept, owners)


class EvaluatedSamples(RecordOf):
    samples: Samples
    stage: str
    summed: bool  # a logged key is summed over the ranks
    drawn: Drawn  # by the steps


@judges(EvaluatedSamples, DuplicatedData)
def judge_evaluated(records: Sequence[EvaluatedSamples], settings: Settings) -> Outcomes:
    first, seen = records[0], [record.samples for record in records]
    # Ranks may answer the same prompts on purpose, each with draws of its own.
    samples_its_own = any(first.drawn or ()) and not is_shared([record.drawn for record in records])
    if repeating := [rank for rank, samples in enumerate(seen) if samples.workers_repeat]:
        yield findings.duplicated_across_workers(first.subject, seen[0].shape.workers, repeating)
    elif samples_its_own or not (lines := twins([s.contents[: s.head] for s in seen], MIN_DISTINCT) or same_sets(seen)):
        yield from [Undecided(DuplicatedData)] if first.stage == "fit" else []  # which passes by its training data
    else:
        fix = findings.how_to_shard(seen[0].shape, settings.words)
        yield findings.evaluated_everywhere(first.subject, lines, first.stage == "predict", first.summed, fix)


class Stretch(Frozen):
    place: str  # "start", "step" or "end"
    drawn: Drawn
    made: int | None  # a digest of the last output
    gathered: bool


class Generated(Record):
    phase: str
    stretches: Sequence[Stretch]


@judges(Generated, SharedRandomness)
def judge_generated(records: Sequence[Generated], settings: Settings) -> Outcomes:
    phase = records[0].phase
    yield from [Undecided(SharedRandomness)] if phase == "validation" else []
    for place in ("step", "end", "start"):
        columns = list(zip(*([each for each in record.stretches if each.place == place] for record in records)))
        shared = [column for column in columns if is_shared([stretch.drawn for stretch in column])]
        alike = [column[0] for column in shared if column[0].made is not None and ranks.agree(s.made for s in column)]
        if alike and len(alike) == len(columns):
            # A hook that draws a few pictures on every rank mostly shows rank 0's alone.
            counts = place == "step" or phase != "validation" or alike[0].gathered
            yield findings.same_generations("warning" if counts else "info", phase, place, len(records))
        elif place == "step" and shared and len(shared) == len(columns):
            yield findings.same_generations(None, phase, place, len(records))
