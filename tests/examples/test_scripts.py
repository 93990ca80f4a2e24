import re

import pytest

from lightning_ddp_guard import assert_parity


@pytest.fixture
def example(script):
    """A short run on two ranks: the accuracies that it printed, and the rules that warned."""

    def run(name, *arguments):
        outcome = script(name, "--ranks", 2, "--epochs", 1, "--report-dir", "report", *arguments)
        assert outcome.results == [0] and "crashed" not in outcome.logs[0], outcome.logs[0]
        scores = [float(score) for score in re.findall(r": ([\d.]+)%$", outcome.logs[0], re.M)]
        return scores, {finding["rule"] for finding in outcome.findings(least="warning")}

    return run


def test_both_kinds_of_advice_recover_the_accuracy_that_more_ranks_lost(example):
    (unchanged, with_gain), found = example("more_ranks.py", "--ranks", 4)
    (linear,), left = example("more_ranks.py", "--ranks", 4, "--fixed")

    assert (found, left) == ({"unscaled-lr"}, set())
    assert unchanged < min(linear, with_gain)


def test_a_local_count_reads_half_the_accuracy_on_two_ranks(example):
    (logged,), found = example("miscounted_accuracy.py")
    (true,), left = example("miscounted_accuracy.py", "--fixed")

    assert (found, left) == ({"unsynced-metric"}, set())
    assert logged == pytest.approx(true / 2, rel=0.1)


@pytest.mark.parametrize(
    ("command", "rules"),
    [
        ("moco_queue.py", {"ungathered-queue"}),
        ("moco_queue.py --fixed", set()),
        ("local_negatives.py", set()),
        ("uneven_patches.py --ranks 4", {"unsynced-gradients", "diverged-weights", "uneven-loss-weight"}),
        ("uneven_patches.py --ranks 4 --fixed sync", {"uneven-loss-weight"}),
        ("small_batchnorm.py --epochs 2", {"unsynced-batchnorm", "repeated-epoch-order"}),
    ],
)
def test_the_guard_finds_the_faults_that_are_left(example, command, rules):
    (score,), found = example(*command.split())

    assert found == rules
    assert score > 20  # twice what guessing gives


@pytest.mark.parametrize("command", ["uneven_patches.py", "small_batchnorm.py --epochs 2"])
def test_a_fixed_job_trains_as_one_process_does(example, command):
    on_ranks, left = example(*command.split(), "--fixed")
    alone, _ = example(*command.split(), "--fixed", "--ranks", 1)

    assert left == set()
    assert on_ranks == pytest.approx(alone, abs=1)


def test_parity_finds_local_negatives(request):
    path = request.config.rootpath / "examples" / "local_negatives.py"

    with pytest.raises(AssertionError, match="batch-coupled-loss"):
        assert_parity(path, steps=1, timeout=120)
    assert_parity(path, "--fixed", steps=1, timeout=120)


@pytest.mark.parametrize("arguments", ["--fixed rate", "--ranks 3", "--epochs 0"])
def test_a_bad_argument_is_refused_by_name(script, arguments):
    outcome = script("moco_queue.py", *arguments.split())

    assert outcome.results == [2]
    assert f"argument {arguments.split()[0]}:" in outcome.logs[0]
