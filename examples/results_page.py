"""Turns measurements into the tables and the plot of docs/examples.md."""

import re
from dataclasses import dataclass
from statistics import mean, stdev

from matplotlib.figure import Figure
from scipy import stats

START, END = "<!-- measured: start -->", "<!-- measured: end -->"


@dataclass
class Scaling:
    """Example 1 at one number of ranks. Each list has a value for each seed."""

    ranks: int
    unchanged: list[float]
    linear: list[float]
    with_gain: list[float]
    gains: list[float]
    found: set[str]


@dataclass
class Comparison:
    """A fault of examples 2 to 5. Each list has a value for each seed."""

    title: str
    one_process: list[float]
    faulty: list[float]
    fixed: list[float]
    found: set[str]


def spread(values, digits=1):
    return f"{mean(values):.{digits}f} ± {stdev(values):.{digits}f}"


def harm(faulty, fixed):
    """Seeds are paired: both runs start from the same weights."""
    gaps = [good - bad for good, bad in zip(fixed, faulty)]
    margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
    low, high = mean(gaps) - margin, mean(gaps) + margin
    interval = f"{mean(gaps):.1f} ({low:.1f} to {high:.1f})"
    if low > 0:
        return f"**{interval}**"
    return f"the faulty run is better: {interval}" if high < 0 else f"none measurable: {interval}"


def rules(found):
    return ", ".join(f"`{rule}`" for rule in sorted(found)) or "none"


def table(*rows):
    head, *body = rows
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *body))


def tables(one_rank, scalings, comparisons):
    by_ranks = table(
        (
            "1. Ranks",
            "Same learning rate",
            "Finding",
            "Scaled linearly",
            "Measured gain",
            "Learning rate and epochs from the gain",
        ),
        (1, spread(one_rank), "", "", "", ""),
        *(
            (s.ranks, spread(s.unchanged), rules(s.found), spread(s.linear), spread(s.gains, 2), spread(s.with_gain))
            for s in scalings
        ),
    )
    by_fault = table(
        ("Fault", "One process", "Faulty", "Fixed", "Harm in points (95%)", "Finding"),
        *(
            (c.title, *map(spread, (c.one_process, c.faulty, c.fixed)), harm(c.faulty, c.fixed), rules(c.found))
            for c in comparisons
        ),
    )
    return f"{by_ranks}\n\n{by_fault}"


def fill(page, text):
    """Replace what lies between the page's markers."""
    filled, count = re.subn(f"{START}.*{END}", lambda _: f"{START}\n{text}\n{END}", page.read_text("utf-8"), flags=re.S)
    if not count:
        raise ValueError(f"{page} lacks the markers {START} and {END}.")
    page.write_text(filled, "utf-8")


def plot(path, one_rank, scalings):
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    ranks = [1, *(scaling.ranks for scaling in scalings)]
    for label, style, runs in (
        ("Same learning rate and epochs", "o-C3", [s.unchanged for s in scalings]),
        ("Scaled linearly (unscaled-lr)", "s-C0", [s.linear for s in scalings]),
        ("Learning rate and epochs from the gain (scaling-efficiency)", "^--C2", [s.with_gain for s in scalings]),
    ):
        runs = [one_rank, *runs]
        axes.errorbar(ranks, [*map(mean, runs)], [*map(stdev, runs)], fmt=style, capsize=3, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ranks, ranks)
    axes.set(xlabel="Ranks", ylabel="Held-out accuracy (%)")
    axes.set_title(f"Digits on CPU ranks: mean and standard deviation of {len(one_rank)} seeds", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower left", frameon=False)
    figure.savefig(path, dpi=130)
