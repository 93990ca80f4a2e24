"""Logged validation values, on the ranks and in one process."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.ranks import agree, evidence
from lightning_ddp_guard.preflight.compare.gradients import factor_text, near, tolerance
from lightning_ddp_guard.preflight.record.records import ProcessRecord
from lightning_ddp_guard.preflight.rules import MetricParity


def shared_keys(rank_zero: ProcessRecord, one_process: ProcessRecord, ignored: Sequence[str]) -> list[str]:
    common = (key for key in rank_zero.metrics if key in one_process.metrics)
    return [key for key in common if not any(key == glob or fnmatchcase(key, glob) for glob in ignored)]


def same(key: str, one: ProcessRecord, other: ProcessRecord, exactly: bool = False) -> bool:
    if key not in other.metrics:
        return False
    left, right = one.metrics[key], other.metrics[key]
    # Lightning keeps logged values in float32, whatever the model's dtype.
    allowed = 1e-6 if exactly else max(1e-4, tolerance(one.epsilon))
    both_nan = math.isnan(left) and math.isnan(right)
    return both_nan or math.isclose(left, right, rel_tol=allowed, abs_tol=0 if exactly else 1e-6)


def differing_keys(rank_zero: ProcessRecord, one_process: ProcessRecord, ignored: Sequence[str]) -> list[str]:
    return [key for key in shared_keys(rank_zero, one_process, ignored) if not same(key, rank_zero, one_process)]


def finding(key: str, ranks: Sequence[ProcessRecord], one_process: ProcessRecord) -> Finding:
    values = {rank: record.metrics[key] for rank, record in enumerate(ranks) if key in record.metrics}
    logged, expected = values[0], one_process.metrics[key]
    factor = logged / expected if expected else math.nan
    message = f"{len(ranks)} ranks log {logged:.6g} where one process logs {expected:.6g}"
    if len(values) < len(ranks) or not agree(f"{value:.6g}" for value in values.values()):
        message += ": it is rank 0's own value"
        fix = 'log it on every rank with sync_dist=True (and reduce_fx="sum" for a sum)'
    elif near(factor, 1 / len(ranks)):
        message += f": a factor of {factor_text(factor, len(ranks))}"
        fix = 'the ranks\' parts of a total are averaged: pass reduce_fx="sum", or divide by the local count'
    elif near(factor, len(ranks)):
        message += f": a factor of {factor_text(factor, len(ranks))}"
        fix = 'the ranks\' values are added up: pass reduce_fx="mean", or divide by the full count'
    else:
        fix = "log a torchmetrics object, or compute the value from lightning_ddp_guard.gather(predictions)"
    return MetricParity.finding(
        "error",
        key,
        f"For the same samples and weights, {message}.",
        fix=fix,
        consequence="The value, and any checkpoint or early stop that follows it, depends on the ranks.",
        ranks=evidence({rank: f"{value:.6g}" for rank, value in values.items()}),
        stage="parity",
        step=len({step.batch for step in one_process.steps}),
    )
