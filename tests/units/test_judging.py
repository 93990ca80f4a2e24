"""The pure parts: schedules, statistics and limits, without processes."""

import itertools
import math
import multiprocessing
import random
import time
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from lightning_ddp_guard.checks.divergence.rules import diverged_weights
from lightning_ddp_guard.checks.sampling.judges.pairs import CHANCE, chance_if_honest, pairs_of
from lightning_ddp_guard.checks.scaling import curves, noise
from lightning_ddp_guard.checks.scaling.probing import probe
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.engine.schedule import Schedule
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.taps.schedulers import curve_of


def audited(interval, batches, window=1):
    schedule = Schedule(interval)
    return [n for n in range(1, batches + 1) if schedule.plan(n, -n % window)[1]]


def test_audits_double_and_then_keep_the_interval():
    assert audited(None, 320) == [1, 2, 4, 8, 16, 32, 64, 100, 200, 300]
    assert audited(1, 4) == [1, 2, 3, 4]
    assert audited(10, 31, window=3) == [1, 3, 6, 9, 12, 21, 30]


def test_only_the_default_interval_stretches():
    assert Schedule(None).fitting_interval(audit_seconds=0.04, batch_seconds=0.05) == 100
    assert Schedule(None).fitting_interval(audit_seconds=0.2, batch_seconds=0.05) == 800
    assert Schedule(100).fitting_interval(audit_seconds=0.2, batch_seconds=0.05) == 100


@given(st.lists(st.integers(0, 3), min_size=1, max_size=300))
def test_evidence_is_bounded_and_odd_ranks_are_a_minority(values):
    assert len(ranks.evidence([str(value * index % 11) for index, value in enumerate(values)])) <= ranks.MAX_GROUPS
    odd = ranks.odd_ranks(values)
    rest = [value for rank, value in enumerate(values) if rank not in odd]
    assert len(set(rest)) <= 1 and all(values.count(values[rank]) < len(rest) for rank in odd if rest)


def test_ten_thousand_tensors_on_a_thousand_ranks_fit_one_screen():
    names, digests = [f"layers.{n}.weight" for n in range(10_000)], [f"{n % 300:016x}" for n in range(1024)]
    lines = terminal.finding_text(diverged_weights(names, len(names), digests, "")).plain.splitlines()
    assert sum(math.ceil((len(line) or 1) / 100) for line in lines) <= 24


def test_a_rule_keeps_ten_findings_and_the_gravest_for_a_subject():
    report = Report(2)
    for number in range(50):
        report.add(Finding("rank-local-state", "warning", f"key{number}", "differs"))
    assert report.add(Finding("rank-local-state", "info", "key0", "differs")) is None
    assert report.add(Finding("rank-local-state", "error", "key0", "differs"))
    assert report.severity_counts() == {"warning": 9, "error": 1}


def dealt(seed, world, duplicates, overlapping):
    contents = [index // 2 if index < duplicates else index for index in range(512)]
    orders = [random.Random(seed * 64 + rank * overlapping).sample(contents, 512) for rank in range(world)]
    return pairs_of([order[rank::world] for rank, order in enumerate(orders)])


@pytest.mark.parametrize(("world", "duplicates"), [(2, 20), (2, 512), (4, 200), (8, 512)])
def test_honest_duplicates_alarm_no_more_often_than_worked_out(world, duplicates):
    chances = [chance_if_honest([dealt(seed, world, duplicates, False)]) for seed in range(300)]
    assert sum(chance < 0.05 for chance in chances) <= 0.08 * len(chances) and min(chances) > 1000 * CHANCE
    assert chance_if_honest([dealt(epoch, world, 0, True) for epoch in range(2)]) < CHANCE


def test_the_interval_of_the_gain_covers_the_truth():
    draws, covered = torch.Generator().manual_seed(0), 0
    for _ in range(200):
        gradients = 0.3 + torch.randn(12, 4, 50, generator=draws)
        norms = zip(gradients.square().sum(2).mean(1).tolist(), gradients.mean(1).square().sum(1).tolist())
        found = noise.estimate(list(norms), 4)
        covered += found.gain_low <= (0.09 + 1) / (0.09 + 1 / 4) <= found.gain_high
    assert 180 <= covered < 200


def height(make):
    curve = curve_of(make(torch.optim.SGD([torch.zeros(1)], lr=1.0)))
    return curve and curves.height_of(curve)


@pytest.mark.parametrize(
    ("make", "length"),
    [
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 80_000), 80_000),
        (lambda o: lr_scheduler.PolynomialLR(o, 700, power=2), 700),
        (lambda o: lr_scheduler.LambdaLR(o, lambda s: min(s / 50, 1 - s / 9000)), 9000),
        (lambda o: lr_scheduler.StepLR(o, 300), None),
        (lambda o: lr_scheduler.MultiStepLR(o, [5000]), None),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.999), None),
        (lambda o: lr_scheduler.CyclicLR(o, 0.1, 1, 5000, cycle_momentum=False), None),
        (lambda o: lr_scheduler.LambdaLR(o, lambda s: 1 - s % 7000 / 7000), None),
        (lambda o: lr_scheduler.LambdaLR(o, lambda s: (s + 1) ** -0.5), None),
    ],
)
def test_the_length_of_a_schedule(make, length):
    assert curves.decay_length(height(make), 3 * (length or 10_000)) == length


def test_the_peak_of_a_schedule_whose_base_rate_is_not_its_peak():
    noam = height(lambda o: lr_scheduler.LambdaLR(o, lambda s: min((s + 1) ** -0.5, (s + 1) * 4000**-1.5)))
    assert noam(curves.peak_step(noam, 100)) == pytest.approx(4000**-0.5, rel=0.01)


def probed(function):
    scheduler = lr_scheduler.LambdaLR(torch.optim.SGD([torch.zeros(1)], lr=1.0), function)
    return probe([(scheduler, lambda curve: curve(30))], list[float])


def test_the_users_schedule_is_asked_in_a_copy(tmp_path):
    calls = []

    def factor(step):
        calls.append(step)
        with suppress(OSError), open(tmp_path / "log", "a") as log:
            log.write("called ")
        return 1 / (1 + step)

    assert probed(factor) == {0: [1 / 31]}
    assert calls == [0] and (tmp_path / "log").read_text() == "called "


def test_a_schedule_that_keeps_state_or_never_answers_gives_no_curve():
    factors = itertools.count(1)
    assert probed(lambda _: 1 / next(factors)) == {}
    assert next(factors) == 2
    assert probed(lambda step: time.sleep(3600 * step) or 1) == {}


def test_the_copy_changes_no_shared_memory_and_removes_no_file(tmp_path):
    calls, scale, flag = multiprocessing.Value("i"), torch.ones(()).share_memory_(), tmp_path / "flag"

    def counting(step):
        calls.value += 1
        return 1 / (1 + step)

    flag.touch()
    assert probed(counting) == probed(lambda step: flag.unlink() if step else 1) == {}
    assert calls.value == 1 and flag.exists()
    assert probed(lambda step: scale.item() / (1 + step)) == {0: [1 / 31]}


def test_very_short_epochs_are_audited_ever_more_rarely():
    schedule = Schedule(100)
    chosen = [epoch + 1 for epoch in range(200) if schedule.audits_pass("epoch", 2 * epoch)]
    assert chosen == [*range(1, 17), 32, 64, 114, 128, 178]
    assert all(schedule.audits_pass("evaluation", 100 * epoch) for epoch in range(200))
