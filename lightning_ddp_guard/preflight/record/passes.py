"""Watching the forward and backward passes that lead to an optimizer step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_ddp_guard.core.job import Backward
from lightning_ddp_guard.preflight.record.observations import CollectiveCall, Passes
from lightning_ddp_guard.preflight.record.places import line_in_fit
from lightning_ddp_guard.preflight.record.reductions import Reductions
from lightning_ddp_guard.preflight.record.sharding import whole

_SHRINK = 2.0**-16  # a power of two rounds nothing


class BackwardPasses(TorchFunctionMode):
    """Sees the torch calls of a training batch, and changes none. It is entered for good."""

    def __init__(self) -> None:
        super().__init__()
        self.gradients: dict[str, Tensor] = {}  # as this batch's last backward pass left them
        self.collectives: list[CollectiveCall] = []
        self._passes, self._reductions = Passes(), Reductions()
        self._in_batch = self._in_the_loops_backward = False
        self._during_batch = ExitStack()

    def start_batch(self, to_shrink: Iterable[Tensor]) -> None:
        self._in_batch = True
        for parameter in to_shrink:
            if parameter.requires_grad:
                self._during_batch.enter_context(parameter.register_hook(lambda gradient: gradient * _SHRINK))

    def end_batch(self) -> None:
        self._during_batch.close()
        self.gradients, self._reductions, self._in_batch = {}, Reductions(), False

    def before_backward(self, loss: Tensor, route: Backward) -> None:
        self._passes.losses.append(float(whole(loss).detach().double().sum()))
        self._begin_backward()
        self._passes.last_backward = route
        self._reductions.before_backward(loss)
        self._in_the_loops_backward = True

    def after_backward(self, parameters: Mapping[str, Tensor]) -> None:
        self._in_the_loops_backward = False
        self._passes.reductions.append(self._reductions.reached())
        self._passes.backward_communicates |= bool(self.take_collectives())
        self.gradients = {name: p.grad.detach().clone() for name, p in parameters.items() if p.grad is not None}

    def take_collectives(self) -> list[CollectiveCall]:
        collectives, self.collectives = self.collectives, []
        return collectives

    def take(self) -> Passes:
        passes, self._passes = self._passes, Passes()
        return passes

    def _begin_backward(self) -> None:
        self._passes.collectives += self.take_collectives()
        self._passes.last_backward_line = line_in_fit()
        self.gradients = {}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not self._in_batch:
            return func(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward) and not self._in_the_loops_backward:
            self._begin_backward()
            self._passes.last_backward = "unseen"
        result = func(*args, **kwargs)
        with suppress(RuntimeError, TypeError):  # without storage, as under vmap
            self._reductions.see(func, args, kwargs, result)
        return result
