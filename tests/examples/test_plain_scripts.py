import os
import re
import runpy
import sys

import pytest
from support.loops import loud
from support.ranks import rank

import lightning_ddp_guard as guard


@pytest.fixture
def example(launch, request):
    """Two epochs on two ranks: the last accuracy that it printed, and the rules that warned."""

    def run(name, *arguments, **options):
        def job():
            os.environ["RANK"], sys.argv = str(rank()), [name, "--epochs", "2", *arguments]
            guard.watch(fail_on="never", **options)
            runpy.run_path(str(request.config.rootpath / "examples" / name), run_name="__main__")

        outcome = launch(job).finished()
        return float(re.findall(r": ([\d.]+)%$", outcome.logs[0], re.M)[-1]), loud(outcome)

    return run


@pytest.mark.parametrize(
    ("name", "options", "rules"),
    [
        ("more_ranks_ddp.py", {"reference_lr": 0.1, "reference_batch_size": 16}, {"unscaled-lr"}),
        ("moco_queue_ddp.py", {}, {"ungathered-queue"}),
        ("uneven_patches_ddp.py", {}, {"unsynced-gradients", "diverged-weights"}),
        ("small_batchnorm_ddp.py", {}, {"unsynced-batchnorm", "repeated-epoch-order"}),
    ],
)
def test_the_fault_is_found_and_the_fixed_script_is_quiet(example, name, options, rules):
    (_, found), (score, left) = example(name, **options), example(name, "--fixed", **options)
    assert (found, left) == (rules, set())
    assert score > 20  # twice what guessing gives


def test_a_local_count_prints_half_the_accuracy(example):
    (printed, _), (true, left) = example("miscounted_accuracy_ddp.py"), example("miscounted_accuracy_ddp.py", "--fixed")
    assert printed == pytest.approx(true / 2, rel=0.1) and left == set()
