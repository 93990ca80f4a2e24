"""Looking for given rows, scaled or not, among the tensors that a loss's graph has saved."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from lightning_ddp_guard.taps import autograd

MAX_ELEMENTS = 1 << 24
ELEMENTS_AT_ONCE = 1 << 19


@torch.no_grad()
def holds(graph: Sequence[Node], wanted: Tensor, reach: Tensor | float) -> bool:
    """Whether one saved tensor has a row within `reach` of each of these, which have length 1."""
    saved = (tensor for node in graph for tensor in autograd.saved_tensors(node))
    return any((distances(wanted, rows) < reach).all() for t in saved for rows in _as_rows(t, wanted.shape[1]))


def directions(tensor: Tensor, width: int) -> Iterator[Tensor]:
    """Its rows at length 1, a bounded number at a time."""
    if tensor.numel() <= ELEMENTS_AT_ONCE:
        yield F.normalize(tensor.detach().reshape(-1, width).float(), dim=1)
    elif len(tensor) == 1:
        yield from directions(tensor[0], width)
    else:
        unit = width if tensor.dim() == 1 else 1
        for part in tensor.split(unit * max(1, ELEMENTS_AT_ONCE * len(tensor) // tensor.numel() // unit)):
            yield from directions(part, width)


def distances(wanted: Tensor, tensor: Tensor) -> Tensor:
    """From each wanted row to the tensor's nearest."""
    with torch.autocast(tensor.device.type, enabled=False):
        nearest = [
            torch.cdist(wanted.to(rows.device), rows, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
            for rows in directions(tensor, wanted.shape[1])
        ]
    return torch.stack(nearest).amin(0).to(wanted.device)


def _as_rows(tensor: Tensor, width: int) -> Iterator[Tensor]:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    # A sharded model frees a layer's weights after its forward, and leaves their shape.
    if dense and tensor.is_floating_point() and 0 < tensor.numel() <= MAX_ELEMENTS and tensor.untyped_storage().size():
        dims = [dim for dim, size in enumerate(tensor.shape) if size == width]
        yield from (tensor.movedim(dim, -1) for dim in dims)
        if not dims and tensor.numel() % width == 0 and tensor.squeeze().dim() == 1:
            yield tensor.squeeze()  # the ranks' vectors, end to end
