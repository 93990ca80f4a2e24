"""Logged validation values, on the ranks and in one process."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import location
from lightning_ddp_guard.core.ranks import agree, evidence
from lightning_ddp_guard.preflight.compare.gradients import factor_text, near, tolerance
from lightning_ddp_guard.preflight.record.observations import LogCall
from lightning_ddp_guard.preflight.record.records import ProcessRecord
from lightning_ddp_guard.preflight.rules import MetricParity

_ADDED_BY_LIGHTNING = re.compile(r"(_epoch|_step)?(/dataloader_idx_\d+)?$")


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


def _values(key: str, ranks: Sequence[ProcessRecord]) -> dict[int, str]:
    return {rank: f"{record.metrics[key]:.6g}" for rank, record in enumerate(ranks) if key in record.metrics}


def is_rank_local(key: str, ranks: Sequence[ProcessRecord]) -> bool:
    """Rank 0 alone may well log a value that it has from all ranks."""
    values = _values(key, ranks)
    return not agree(values.values()) or (len(values) < len(ranks) and not ranks[0].validation_collectives)


def _fix_for_a_local_value(call: LogCall) -> str:
    if call.is_object:
        return "give each add_state a dist_reduce_fx" if call.synced else "leave sync_on_compute on"
    if call.rank_zero_only:
        add = "" if call.synced else " with sync_dist=True"
        return f"drop rank_zero_only=True, which keeps the other ranks out, and log it on every rank{add}"
    if call.own_group:
        return "leave sync_dist_group out, so that all ranks take part"
    if call.synced:
        return "log it on every rank, under the same keys in the same order"
    return "log it on every rank with sync_dist=True" + ("" if call.sums else ' (and reduce_fx="sum" for a sum)')


def _fix_for_a_factor(too_small: bool, call: LogCall) -> str:
    if call.is_object:
        return 'keep totals and counts as states with dist_reduce_fx="sum", and divide only in compute()'
    if too_small and not call.sums and call.synced:
        return 'the ranks\' parts of a total are averaged: pass reduce_fx="sum", or divide by the local count'
    if not too_small and call.sums and call.synced:
        return 'the ranks\' values are added up: pass reduce_fx="mean", or divide by the full count'
    return "take the total and the count that it is divided by from the same samples: all ranks' for both"


def finding(key: str, ranks: Sequence[ProcessRecord], one_process: ProcessRecord, depends_on_order: bool) -> Finding:
    logged, expected, calls = ranks[0].metrics[key], one_process.metrics[key], ranks[0].log_calls
    call = calls.get(key) or calls.get(_ADDED_BY_LIGHTNING.sub("", key)) or LogCall()
    gather = next((c for c in ranks[0].validation_collectives if c.operation == "all_gather"), None)
    factor, line = logged / expected if expected else math.nan, call.line
    message = f"{len(ranks)} ranks log {logged:.6g} where one process logs {expected:.6g}"
    if is_rank_local(key, ranks):
        message += ": it is rank 0's own value"
        fix = _fix_for_a_local_value(call)
    elif near(factor, 1 / len(ranks)) or near(factor, len(ranks)):
        message += f": a factor of {factor_text(factor, len(ranks))}"
        fix = _fix_for_a_factor(factor < 1, call)
    elif depends_on_order:
        message += ": it depends on the order of the samples, and the ranks' results are not in the dataset's order"
        fix = "have the dataset return each sample's index, gather that with the results, and pair or sort by it"
        line = gather.line if gather else line
    elif call.is_object:
        fix = 'keep totals and counts as states with dist_reduce_fx="sum", or all values with "cat", and use compute()'
    elif gather:
        fix = f"compute it from the predictions and targets of all ranks, and not only from what {gather.line} gathers"
    else:
        fix = "log a torchmetrics object, or compute the value from lightning_ddp_guard.gather(predictions)"
    return MetricParity.finding(
        "error",
        key,
        f"For the same samples and weights, {message}.",
        fix=fix,
        consequence="The value, and any checkpoint or early stop that follows it, depends on the ranks.",
        ranks=evidence(_values(key, ranks)),
        stage="parity",
        step=len({step.batch for step in one_process.steps}),
        location=location(line),
    )
