"""The lines that a healthy run prints: one at the start and one at the end."""

import math
from typing import Any

from lightning_ddp_guard.compat import loops
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.report.terminal import tally
from lightning_ddp_guard.runtime.run import Run


def run_facts(run: Run) -> dict[str, Any]:
    trainer = run.trainer
    local = sum(run.batch_sizes) or None
    steps = loops.steps_an_epoch(trainer)
    rates = [group.get("lr") for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return {
        "batch_a_rank": local,
        "accumulation": trainer.accumulate_grad_batches,
        "global_batch": local and local * run.world_size * trainer.accumulate_grad_batches,
        "steps_an_epoch": steps if math.isfinite(steps) else None,
        "rates": list(dict.fromkeys(float(rate) for rate in rates if rate is not None))[:8],
    }


def opening_line(facts: dict[str, Any], world_size: int) -> str:
    parts = [plural(world_size, "rank")]
    if facts["global_batch"]:
        window = f" x {facts['accumulation']} accumulated" if facts["accumulation"] > 1 else ""
        parts.append(f"global batch {facts['global_batch']:,} ({facts['batch_a_rank']} x {parts[0]}{window})")
    if facts["steps_an_epoch"]:
        parts.append(f"{plural(facts['steps_an_epoch'], 'step')} an epoch")
    if facts["rates"]:
        parts.append(f"rate {first_few([f'{rate:.3g}' for rate in facts['rates']])}")
    return ", ".join(parts)


def add_cost(before: dict[str, Any], stage: dict[str, Any]) -> dict[str, Any]:
    """The report's cost covers every stage of its Trainer."""
    total = stage | {name: before.get(name, 0) + stage[name] for name in ("guard_seconds", "run_seconds", "audits")}
    if before.get("interval_stretched"):
        total |= {"interval": before["interval"], "interval_stretched": True}
    total["percent"] = 100 * total["guard_seconds"] / total["run_seconds"]
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in total.items()}


def closing_line(report: Report, path: str | None) -> str:
    cost = report.sections["cost"]
    line = f"{tally(report)}; took {cost['guard_seconds']:.2f} s of {cost['run_seconds']:.1f} s"
    if cost["interval_stretched"]:
        line += f", with audits stretched to every {cost['interval']:,} batches"
    return f"{line}. Report: {path}" if path else f"{line}."
