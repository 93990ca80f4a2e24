"""How many samples BatchNorm sees, and which of its calls all ranks make together."""

from collections.abc import Sequence

from lightning_ddp_guard.checks.batchnorm import rules
from lightning_ddp_guard.checks.batchnorm.rules import CONVERT, LossyBatchnormConversion, UnsyncedBatchnorm
from lightning_ddp_guard.checks.batchnorm.settings import BatchNormSettings
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.judge import Excused, Outcomes, Settings, Undecided, judges
from lightning_ddp_guard.core.record import Message, Record


class OwnForwards(Record):
    converted: bool  # by torch's conversion
    count: int
    names: Sequence[str]  # the first few
    kind: str


@judges(OwnForwards, LossyBatchnormConversion)
def judge_conversion(records: Sequence[OwnForwards], settings: Settings) -> Outcomes:
    if not (first := records[0]).converted:
        yield Undecided(LossyBatchnormConversion, "torch's conversion is not in use")
    elif first.names:
        yield rules.lossy_conversion(first.names, first.count, first.kind)


class LocalLayers(Record):
    """Unsynchronised layers that ran in training mode: those with too few samples or, without any, all."""

    count: int = 0
    names: Sequence[str] = ()  # the first few
    samples: int = 0  # the fewest that one of them saw
    shuffled: bool = False
    on_cpu: bool = False
    converted: bool = False  # the framework was asked to, so these were made later


@judges(LocalLayers, UnsyncedBatchnorm)
def judge_layers(records: Sequence[LocalLayers], settings: Settings) -> Outcomes:
    if all(record.shuffled for record in records):
        yield Excused(UnsyncedBatchnorm, "BatchNorm is shuffled across ranks, as in MoCo")
    elif worst := min((record for record in records if record.count), key=lambda r: r.samples, default=None):
        limits, samples = settings.own(BatchNormSettings) or BatchNormSettings(), [record.samples for record in records]
        words = settings.words
        fix = f"{words.sync_batchnorm}, or call {CONVERT}"
        if worst.on_cpu or words.is_sharded or words.data_group:
            fix = f"call {CONVERT}"
        if worst.converted:
            fix = f"these layers were made after the conversion, so call {CONVERT} once they exist"
        yield rules.unsynced_batchnorm(worst.names, worst.count, worst.samples, samples, limits, fix)


class LayerCall(Record):
    site: str  # the layer, and the lines that led to it
    with_gradients: bool
    position: int  # of the layer in the model


class Synchronise(Message):
    site: str


class GoOnAlone(Message):
    """Ranks at this site run the layer plainly, and the others ask again."""

    site: str


@judges(LayerCall)
def judge_call(records: Sequence[LayerCall], settings: Settings) -> Outcomes:
    callers = ranks.groups(records)
    if len(callers) == 1:
        yield Synchronise(records[0].site)
    else:  # the call that the other ranks are least likely to reach later
        extra = min(callers, key=lambda call: (call.with_gradients, len(callers[call]), call.position, callers[call]))
        yield GoOnAlone(extra.site)


class SteadySites(Record):
    sites: Sequence[str]


class TrustSites(Message):
    sites: Sequence[str]


@judges(SteadySites)
def judge_steady_sites(records: Sequence[SteadySites], settings: Settings) -> Outcomes:
    if common := set(records[0].sites).intersection(*(record.sites for record in records)):
        yield TrustSites(sorted(common))
