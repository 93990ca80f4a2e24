"""Whether ranks draw the same random numbers where they should not, or different ones where they should agree."""

from collections.abc import Sequence

from lightning_ddp_guard.checks.sampling import findings
from lightning_ddp_guard.checks.sampling.rules import OverlappingShards, SharedRandomness
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Frozen, Message, Record

Drawn = Sequence[int | None] | None  # for each generator, the state that was drawn from, if any; None if not known


class Draws(Record):
    step: Drawn
    loader: Drawn
    in_workers: bool = False


def is_shared(drawn: Sequence[Drawn]) -> bool | None:
    """Whether all ranks drew from one state of some generator. None where that is not known."""
    known = [states for states in drawn if states]
    if len(known) < len(drawn):
        return None
    return any(column[0] is not None and ranks.agree(column) for column in zip(*known))


@judges(Draws, SharedRandomness)
def judge_draws(records: Sequence[Draws], settings: Settings) -> Outcomes:
    in_step, in_loader = is_shared([r.step for r in records]), is_shared([r.loader for r in records])
    if in_step or in_loader:
        yield findings.shared_randomness(
            bool(in_step), bool(in_loader), records[0].in_workers, len(records), settings.words
        )
    elif in_step is None:
        yield Undecided(SharedRandomness)


class SamplerSeeds(Frozen):
    """Of one training loader."""

    seeds: Sequence[int | None]  # of the distributed samplers that shuffle
    permutes: bool  # a wrapped sampler picks without replacement from what all ranks hold
    generator: int | None  # the state of that sampler's own


class RandomStreams(Record):
    loaders: Sequence[SamplerSeeds]
    state: int  # of torch's global generator
    seed: int
    epoch: int
    first_epoch: bool
    samplers_share_a_stream: bool


class UseSeeds(Message):
    loader: int
    seeds: Sequence[int | None]


class ShareSamplerStream(Message):
    seed: int


class SeparateStreams(Message):
    seed: int


@judges(RandomStreams)
def judge_streams(records: Sequence[RandomStreams], settings: Settings) -> Outcomes:
    first, same_state = records[0], ranks.agree(record.state for record in records)
    for place, column in enumerate(zip(*(record.loaders for record in records))):
        if not settings.repairs(OverlappingShards, name := f"train loader {place}"):
            continue
        if not ranks.agree(loader.seeds for loader in column):
            yield UseSeeds(place, column[0].seeds)
            yield OverlappingShards.repair(
                name, "Every rank's sampler now has rank 0's seed.", fix=settings.words.one_seed
            )
        own = [loader.generator for loader in column]
        together = (same_state or first.samplers_share_a_stream) if own[0] is None else ranks.agree(own)
        if not together and all(loader.permutes for loader in column):
            yield ShareSamplerStream((first.seed + first.epoch) % 2**63)
            message = "The wrapped sampler now draws from one random stream on all ranks."
            yield OverlappingShards.repair(name, message, fix="shuffle with a generator seeded by the epoch alone")
    if settings.repairs(SharedRandomness) and first.first_epoch and same_state:
        yield SeparateStreams(first.seed)
        message = "Each rank now has a reproducible random stream of its own. Samplers and splits keep the shared one."
        yield SharedRandomness.repair(settings.words.step, message, fix=settings.words.seed_steps)
