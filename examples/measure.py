"""Runs every example over several seeds, and rewrites the tables and the plot of docs/examples.md."""

import argparse
import functools
import io
import os
import platform
import re
import tempfile
from contextlib import redirect_stderr, suppress
from importlib.metadata import version
from pathlib import Path

import jobs
import local_negatives
import miscounted_accuracy
import moco_queue
import more_ranks
import results_page
import small_batchnorm
import uneven_patches

import lightning_ddp_guard as guard

DOCS = Path(__file__).parent.parent / "docs"
FAULTS = (
    ("2. Local count over the whole dataset", miscounted_accuracy, ("count",)),
    ("3. MoCo v2, ungathered queue", moco_queue, ("queue",)),
    ("3. MoCo v3, local negatives", local_negatives, ("negatives",)),
    ("4. Patches, unsynced and unevenly weighted", uneven_patches, ("sync", "weight")),
    ("4. Uneven weights alone", uneven_patches, ("weight",)),
    ("5. Small-batch BatchNorm, never reseeded", small_batchnorm, ("batchnorm", "order")),
    ("5. Small-batch BatchNorm alone", small_batchnorm, ("batchnorm",)),
)


@functools.cache
def once(run, faults, ranks, epochs, seed, *arguments):
    """A run's score, its alarms and its report."""
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        job = jobs.Job(faults, ranks, epochs, seed, Path(folder))
        score = run(job, *arguments)
        if job.alarms() and not faults:
            raise RuntimeError(f"{run.__module__} is fixed, and on {ranks} ranks it set off {job.alarms()}.")
        return score, job.alarms(), job.report()


def over_seeds(example, faults, ranks, seeds):
    """The scores, the rules that fired with every seed, and the reports."""
    scores, alarms, reports = zip(*(once(example.run, faults, ranks, example.EPOCHS, seed) for seed in seeds))
    print(
        f"{example.__name__}, {ranks} x CPU, {' + '.join(faults) or 'fixed'}: {results_page.spread(scores)}", flush=True
    )
    return scores, set.intersection(*alarms), reports


def parity_findings(example, *arguments):
    try:
        guard.assert_parity(example.__file__, *arguments, ranks=example.RANKS)
    except AssertionError as mismatch:
        return set(re.findall(r"error\[([a-z-]+)\]", str(mismatch)))
    return set()


def scaling(ranks, seeds):
    unchanged, found, reports = over_seeds(more_ranks, more_ranks.FAULTS, ranks, seeds)
    linear, _, _ = over_seeds(more_ranks, (), ranks, seeds)
    gains = [report["scaling"]["gain"] for report in reports]
    with_gain = [
        once(more_ranks.run_with_gain, (), ranks, more_ranks.EPOCHS, seed, gain)[0] for seed, gain in zip(seeds, gains)
    ]
    return results_page.Scaling(ranks, unchanged, linear, with_gain, gains, found)


def comparison(title, example, faults, seeds):
    one_process, _, _ = over_seeds(example, (), 1, seeds)
    faulty, found, _ = over_seeds(example, faults, example.RANKS, seeds)
    fixed, _, _ = over_seeds(example, (), example.RANKS, seeds)
    if example is local_negatives:
        found |= parity_findings(example)
        guard.assert_parity(example.__file__, "--fixed", ranks=example.RANKS)
    return results_page.Comparison(title, one_process, faulty, fixed, found)


def machine():
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "scikit-learn"))
    return f"{os.cpu_count()} cores ({processor}), with {libraries}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="how many; 5 by default")
    seeds = range(parser.parse_args().seeds)
    if len(seeds) < 2:
        parser.error("a spread needs at least 2 seeds")
    with suppress(AttributeError, OSError):  # with more ranks than cores, they preempt each other less
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    one_rank, _, _ = over_seeds(more_ranks, (), 1, seeds)
    scalings = [scaling(ranks, seeds) for ranks in (2, 4, 8)]
    comparisons = [comparison(*fault, seeds) for fault in FAULTS]

    method = f"Accuracy in percent: the mean ± standard deviation of seeds 0 to {seeds[-1]}.\nMeasured on {machine()}."
    text = f"{method}\n\n{results_page.tables(one_rank, scalings, comparisons)}"
    results_page.fill(DOCS / "examples.md", text)
    results_page.plot(DOCS / "accuracy-by-ranks.png", one_rank, scalings)
    print(f"\n{text}\n\nWrote docs/examples.md and docs/accuracy-by-ranks.png.")


if __name__ == "__main__":
    main()
