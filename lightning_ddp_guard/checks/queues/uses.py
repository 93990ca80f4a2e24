"""What a job does with a tensor that differs between ranks: whether its loss reads it, and whether it is a total."""

import ast
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ddp_guard.taps import autograd, saved_rows, source

MAX_NODES = 2000
ROWS_TO_FIND = 2
_SUMS = ("all_reduce", "all_gather", "reduce", "gather", "gather_for_metrics")
_LAYOUT = ("shape", "dtype", "device", "size", "numel")


@torch.no_grad()
def telling_rows(tensor: Tensor) -> list[Tensor]:
    """The longest few of a matrix's rows and of its columns, at length 1. A queue may begin as zeros."""
    if tensor.dim() != 2 or not tensor.is_floating_point() or tensor.numel() > saved_rows.MAX_ELEMENTS:
        return []
    found = []
    for rows in (tensor, tensor.T):
        if len(rows) >= ROWS_TO_FIND and rows.shape[1] >= 3:
            lengths, places = rows.norm(dim=1).topk(ROWS_TO_FIND)
            found += [F.normalize(rows[places].float(), dim=1)] if lengths.min() > 0 else []
    return found


def reach_the_loss(rows: Iterable[Tensor], loss: Tensor) -> bool:
    graph = list(autograd.nodes(loss.grad_fn, MAX_NODES)) if loss.grad_fn else []
    return any(saved_rows.holds(graph, wanted, reach=0.005) for wanted in rows)


def is_summed_total(attribute: str, owners: Iterable[object]) -> bool:
    """Whether the code adds to it in one place, and reads it only where it also sums over the ranks."""
    functions = [f for owner in owners for f in source.methods(owner) if source.mentions(f.tree, attribute)]
    reading = [function for function in functions if _reads(function, attribute)]
    adds = any(_adds_to(node, attribute) for function in functions for node in function.nodes())
    return adds and bool(reading) and all(map(_sums_over_ranks, reading))


def _adds_to(node: ast.AST, attribute: str) -> bool:
    if isinstance(node, ast.AugAssign):
        return isinstance(node.op, ast.Add) and source.writes(node, attribute)
    return bool(source.own_words(node) & {"add", "index_add", "scatter_add"}) and source.writes(node, attribute)


def _reads(function: source.Function, attribute: str) -> bool:
    nodes = function.nodes()
    written = {id(part) for node in nodes for target in source.targets(node) for part in ast.walk(target)}
    layout = {id(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr in _LAYOUT}
    return any(isinstance(n, ast.Attribute) and n.attr == attribute and id(n) not in written | layout for n in nodes)


def _sums_over_ranks(function: source.Function) -> bool:
    synced_logs = (call for call in function.calls("log", "log_dict") if "sync_dist" in source.own_words(call))
    return bool(function.calls(*_SUMS)) or any(synced_logs)
