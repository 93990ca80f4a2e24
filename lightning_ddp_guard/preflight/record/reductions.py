"""The means and sums that a loss is made of. They tell a loss that couples samples from one that miscounts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_ddp_guard.preflight.record.observations import Reduction
from lightning_ddp_guard.preflight.record.places import line_in_fit
from lightning_ddp_guard.taps import autograd
from lightning_ddp_guard.taps.meshes import is_distributed

MAX_REDUCTIONS = 2000  # for each loss
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Clone", "ToCopy", "Alias", "View", "Squeeze", "Unsqueeze", "Where", "_DDPSink"}
_LINEAR |= {"Stack", "Select", "Mean", "Sum", "NanToNum"}


def _measure(
    func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], value: float
) -> Reduction:
    tensor, name = cast(Tensor, args[0]), getattr(func, "__name__", "")
    other = Reduction(line_in_fit(), "other", value, value, abs(value))
    if name in ("mean", "nanmean", "sum", "nansum"):
        total, magnitude = float(tensor.double().nansum()), float(tensor.double().abs().nansum())
        return replace(other, kind="sum" if "sum" in name else "mean", total=total, magnitude=magnitude)
    if kwargs.get("reduction") in ("mean", "batchmean"):  # only the function knows what it divides by
        total = float(cast(Tensor, func(*args, **{**kwargs, "reduction": "sum"})))
        return replace(other, kind="mean", total=total, magnitude=abs(total))
    return replace(other, kind="sum") if kwargs.get("reduction") == "sum" else other


def _linear_part(loss: Tensor, ends: Collection[Node | None]) -> set[Node | None]:
    """The nodes that the loss only scales and adds up."""
    found, todo = {loss.grad_fn}, [loss.grad_fn]
    while todo:
        if (node := todo.pop()) is None or node in ends:
            continue
        kind, children = autograd.kind(node), autograd.children(node)
        scales = (kind == "Mul" and sum(child is not None for child in children) == 1) or (
            kind == "Div" and not any(children[1:])
        )
        if scales or kind in _LINEAR:
            todo += set(children) - found
            found.update(children)
    return found


class Reductions:
    """Those of one batch."""

    def __init__(self) -> None:
        self._made: list[tuple[Reduction, Node | None]] = []
        self._slopes: dict[int, float] = {}

    def see(
        self, func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], result: object
    ) -> None:
        if not (
            isinstance(result, Tensor)
            and not is_distributed(result)
            and result.grad_fn
            and not result.dim()
            and result.is_floating_point()
        ):
            return
        if not (args and isinstance(tensor := args[0], Tensor) and tensor.dim()) or len(self._made) >= MAX_REDUCTIONS:
            return
        if tensor.dim() == 1 and autograd.kind(tensor.grad_fn) == "Stack":  # of losses, not of targets
            return
        with torch.no_grad():
            reduction = _measure(func, args, kwargs, float(result))
        index, slopes = len(self._made), self._slopes
        self._made.append((reduction, result.grad_fn))

        def note_slope(slope: Tensor | None) -> None:
            slopes[index] = 0.0 if slope is None else float(slope.detach())

        result.register_hook(note_slope)

    def before_backward(self, loss: Tensor) -> None:
        linear = _linear_part(loss, {node for _, node in self._made})
        self._made = [(replace(made, linear=made.linear or node in linear), node) for made, node in self._made]
        self._slopes.clear()

    def reached(self) -> list[Reduction]:
        """After a backward pass."""
        return [replace(made, slope=self._slopes[i]) for i, (made, _) in enumerate(self._made) if self._slopes.get(i)]
