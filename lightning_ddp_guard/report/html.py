"""The self-contained HTML page."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_ddp_guard.core.text import plural, printable
from lightning_ddp_guard.report import run, terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.folder import StoredRun

if TYPE_CHECKING:
    import jinja2

PLOT_WIDTH = 720
PLOT_HEIGHT = 280
MAX_LABELS = 12


@dataclass(frozen=True)
class _Column:
    step: int
    x: float
    labelled: bool
    odd: list[tuple[float, float, str]]  # top, height and title of each run of odd ranks


def _verdict(report: Report) -> tuple[str, str]:
    found = report.severity_counts()
    if isinstance(parity := report.sections.get("parity"), dict):
        verdict = str(parity.get("verdict"))
        return {"match": "good", "mismatch": "error"}.get(verdict, "warning"), f"Parity: {verdict}"
    for severity in ("error", "warning"):
        if found[severity]:
            return severity, f"{plural(found[severity], severity)} found"
    if isinstance(ended := report.sections.get("exception"), dict):
        return "error", f"Rank {ended.get('rank')} raised {ended.get('type')}"
    if (status := report.sections.get("status")) in ("running", "failed"):
        return ("error", "The job failed") if status == "failed" else ("warning", "No fault found so far")
    return ("good", "No fault found") if report.status_counts()["passed"] else ("warning", "Nothing was checked")


def _picture(report: Report) -> dict[str, object] | None:
    """Ranks by audited steps, for a run whose weights diverged."""
    try:
        audits = [
            (int(audit["step"]), [(int(low), int(high)) for low, high in audit["odd"]])
            for audit in report.sections["weight_audits"]
        ]
    except (KeyError, TypeError, ValueError):
        return None
    if not any(odd for _, odd in audits):
        return None
    ranks = max(report.world_size, 1)
    height, width = min(PLOT_HEIGHT, 28 * ranks), PLOT_WIDTH / len(audits)
    row, stride = height / ranks, -(-len(audits) // MAX_LABELS)
    first = next(index for index, (_, odd) in enumerate(audits) if odd)
    columns = [
        _Column(
            step,
            index * width,
            (index - first) % stride == 0,
            # One rank among hundreds must still be visible.
            [(low * row, max(5, (high - low + 1) * row), _span(low, high)) for low, high in odd],
        )
        for index, (step, odd) in enumerate(audits)
    ]
    ticks = sorted({*range(0, ranks - ranks // 16, -(-ranks // 8)), ranks - 1})
    return {
        "columns": columns,
        "width": width,
        "height": height,
        "ticks": [(rank, (rank + 0.5) * row) for rank in ticks],
        "first": columns[first],
        "last_equal": audits[first - 1][0] if first else None,
    }


def _span(low: int, high: int) -> str:
    return f"rank {low}" if low == high else f"ranks {low}-{high}"


def _lines(value: object) -> list[str]:
    """A plain value of the report as a person would write it."""
    if isinstance(value, list):
        return [", ".join(" ".join(map(str, v)) if isinstance(v, list) else str(v) for v in value)]
    return ["yes" if value else "no"] if isinstance(value, bool) else str(value).split("\n")


def _rows(table: dict[str, object]) -> dict[str, list[str]]:
    return {key.replace("_", " "): _lines(value) for key, value in table.items() if value not in (None, "", [])}


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2  # not needed until a run ends

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.jinja")


def _view(report: Report, title: str) -> dict[str, object]:
    tone, verdict = _verdict(report)
    tables = {name: report.sections.get(name) for name in ("parity", "exception", "run", "hosts", "cost")}
    return {
        "report": report,
        "title": title,
        "tone": tone,
        "verdict": verdict,
        "headline": terminal.headline(report),
        "lines": list(filter(None, (run.identity_of(report), *terminal.unmatched_ignores(report)))),
        "picture": _picture(report),
        "tables": {name: _rows(table) for name, table in tables.items() if isinstance(table, dict)},
    }


def render_runs(runs: Sequence[StoredRun]) -> str:
    views = [_view(one.report, one.title) for one in runs if one.report]
    return _template().render(runs=views, place_of=terminal.place_of)


def render(report: Report) -> str:
    return render_runs([StoredRun("", True, report)])
