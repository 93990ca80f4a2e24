"""Each family's judges on plain records: what fires, what passes, and what is too little to tell."""

import math
import random

import pytest

from lightning_ddp_guard.checks.batchnorm.judges import LocalLayers, OwnForwards
from lightning_ddp_guard.checks.divergence.judges.config import Setup
from lightning_ddp_guard.checks.divergence.judges.replicas import Replica, Tables
from lightning_ddp_guard.checks.loss.judges import Losses, LossTerms, Moment, Term
from lightning_ddp_guard.checks.metrics.judges.evaluation import Scored
from lightning_ddp_guard.checks.metrics.judges.keys import KeyNames
from lightning_ddp_guard.checks.metrics.judges.values import EpochValue, LoggedValues
from lightning_ddp_guard.checks.queues.judges import HeldState, Suspect, Write
from lightning_ddp_guard.checks.sampling.judges.order import EpochOrder, Repeat
from lightning_ddp_guard.checks.sampling.judges.samples import Samples
from lightning_ddp_guard.checks.sampling.judges.splits import FoundInTraining
from lightning_ddp_guard.checks.sampling.shape import Shape
from lightning_ddp_guard.checks.scaling.judges.rates import Peak, Rates
from lightning_ddp_guard.checks.scaling.judges.sizes import Processes, ScheduleLength, ScheduleLengths
from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.judge import JUDGES, Settings
from lightning_ddp_guard.engine.judging import statuses
from lightning_ddp_guard.engine.wire import Packed

SETTINGS = Settings(arguments=Reference.parse(0.1, 16, "linear"))
ORDER = random.Random(0).sample(range(128), 128)


def order(**fields):
    return [EpochOrder("loader", 1, "Sampler", has_shuffler=True, by_index=True, **fields)] * 2


def samples(*heads):
    return [Samples("loader", Shape(size=128, share=64, items="same"), 0, len(h), h, h, [None] * len(h)) for h in heads]


def logged(*values):
    return [LoggedValues({"loss": EpochValue(("loss", "loss"), "step", False, value)}, {}) for value in values]


def hyperparameter(*values):
    return [Setup({"hyperparameters": value}, {"hyperparameters": {"decay": value}}) for value in values]


def optimizer_rates(*values):
    return [Tables(Replica("equal", value), {"weight": 1}, {"lr": value}) for value in values]


def queue(**fields):
    def held(mine):
        watched = {"keys": Suspect(Write("shift", 8, mine), is_buffer=True, combined=fields.get("combined", False))}
        return HeldState(mine, False, ["keys"], watched, fields["overwritten"], [8], {"keys": (mine, "[64, 4]")})

    return [held("a"), held("b")]


def rates(peak, final=True):
    return [Rates([16], peaks=[Peak([peak], final=final)]), Rates([16])]


def schedule(length):
    return [ScheduleLengths([ScheduleLength("CosineAnnealingLR", length, 100)]), ScheduleLengths()]


CASES = [
    ("repeated-epoch-order", order(repeat=Repeat(shuffler_epoch="stood")), "error"),
    ("repeated-epoch-order", order(repeat=Repeat(surprise=3)), None),
    ("repeated-epoch-order", order(changed=True), "passed"),
    ("duplicated-data", samples(ORDER[:64], ORDER[:64]), "error"),
    ("duplicated-data", samples(ORDER[::2], ORDER[1::2]), "passed"),
    ("duplicated-data", samples([1], [1]), None),
    ("overlapping-shards", samples(ORDER[:64], ORDER[32:96]), "warning"),
    ("split-leak", [FoundInTraining("loader", 0, 64, hits, 1, True) for hits in (0, 50)], "error"),
    ("split-leak", [FoundInTraining("loader", 0, 64, 0, 1, True)] * 2, "passed"),
    ("unsynced-metric", logged(0.5, 0.6), "warning"),
    ("unsynced-metric", logged(0.5, 0.5 + 6e-8), "passed"),
    ("unsynced-metric", [*logged(0.5), LoggedValues({}, {})], None),
    ("mismatched-log-keys", [KeyNames(names, True, False) for names in (["a", "b"], ["b", "a"])], "error"),
    ("mismatched-log-keys", [KeyNames(names, False, False) for names in (["a", "b"], ["a"])], "passed"),
    ("padded-evaluation", [Scored("loader", 11, 21, True, 4, False)] * 2, "warning"),
    ("padded-evaluation", [Scored("loader", 21, 21, False, 4, False)] * 2, "passed"),
    ("unsynced-batchnorm", [LocalLayers(1, ["norm"], 4)] * 2, "warning"),
    ("unsynced-batchnorm", [LocalLayers(1, ["norm"], 4, shuffled=True)] * 2, "passed"),
    ("lossy-batchnorm-conversion", [OwnForwards(False, 1, ["norm"], "Fused")] * 2, "skipped"),
    ("ungathered-queue", queue(overwritten=True), "error"),
    ("ungathered-queue", queue(overwritten=False), "warning"),
    ("ungathered-queue", queue(overwritten=False, combined=True), "passed"),
    ("unscaled-lr", rates(0.1), "error"),
    ("unscaled-lr", rates(0.1, final=False), "skipped"),
    ("unscaled-lr", rates(0.2), "passed"),
    ("schedule-length-mismatch", schedule(200), "warning"),
    ("schedule-length-mismatch", schedule(100), "passed"),
    ("wrong-world-size", [Processes(4, 4, 1)] * 2, "error"),
    ("wrong-world-size", [Processes(1, 1, 1, 2, "WORLD_SIZE")], "warning"),
    ("wrong-world-size", [Processes(2, 2, 1)] * 2, "passed"),
    ("non-finite-loss", [Losses(False, None), Losses(True, Moment(3, 0, 3))], "warning"),
    ("non-finite-loss", [Losses(False, None), Losses(True, Moment(3, 0, 3), skipped_by_scaler=True)], "info"),
    ("uneven-loss-weight", [LossTerms([[Term(count, 1 / count)]], False, False) for count in (100, 110)], "info"),
    ("uneven-loss-weight", [LossTerms([[Term(count, 1 / 105)]], False, False) for count in (100, 110)], "passed"),
    ("mismatched-config", hyperparameter("0.1", "0.2"), "warning"),
    ("mismatched-config", hyperparameter("0.1", repr(math.nextafter(0.1, 1))), "passed"),
    ("diverged-optimizer", optimizer_rates("0.1", "0.2"), "error"),
    ("diverged-optimizer", optimizer_rates("0.1", "0.10000001"), "passed"),
    ("diverged-weights", [Replica("a"), Replica("b")], None),  # it asks which tensors first
    ("diverged-weights", [Replica("a")] * 2, "passed"),
    ("unsynced-gradients", [Replica("a", stepped=True), Replica("a")], None),
]


@pytest.mark.parametrize(("rule", "records", "expected"), CASES)
def test_verdicts(rule, records, expected):
    judge, received = JUDGES[type(records[0])], [Packed.of("", "", record).unpack() for record in records]
    outcomes = list(judge.decide(received, SETTINGS))
    found = {outcome.rule: outcome.severity for outcome in outcomes if isinstance(outcome, Finding)}
    assert (found | {name: status for name, status, _ in statuses(judge.evidence_for, outcomes)}).get(rule) == expected
    assert received == [Packed.of("", "", record).unpack() for record in records], "the judge changed its records"
