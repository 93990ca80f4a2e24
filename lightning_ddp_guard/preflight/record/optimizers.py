"""The moment at which an optimizer is given its gradients, and rank 0's settings and state for the one process."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddp_guard.preflight.record import torch_internals
from lightning_ddp_guard.preflight.record.records import OptimizerSnapshot
from lightning_ddp_guard.preflight.record.store import DiskStore, pack

MAX_STATE_BYTES = 2**28  # a larger state is not copied: it follows from equal gradients and settings
_Step = Callable[..., object]


def _closure_in(args: tuple[object, ...], kwargs: Mapping[str, object]) -> _Step | None:
    closure = args[0] if args else kwargs.get("closure")
    return closure if callable(closure) else None


class StepWatcher:
    """`given` may come twice for a step: an optimizer of the job's own can clip, and then call one of torch's."""

    def __init__(
        self, begin: Callable[[Optimizer], None], given: Callable[[Optimizer], None], end: Callable[[], None]
    ) -> None:
        self._begin, self._given, self._end = begin, given, end
        self._outer: Optimizer | None = None
        for kind in vars(torch.optim).values():
            if isinstance(kind, type) and issubclass(kind, Optimizer) and "step" in vars(kind):
                kind.step = self._torchs_step(kind.step)  # type: ignore[method-assign, assignment]

    def _torchs_step(self, step: _Step) -> _Step:
        @functools.wraps(step)
        def watched(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
            outer, self._outer = self._outer, None
            if outer is not None and _closure_in(args, kwargs) is None:
                self._given(outer)
            return step(optimizer, *args, **kwargs)

        return watched

    def watch(self, optimizer: Optimizer) -> None:
        step: _Step = optimizer.step

        @functools.wraps(step)
        def watched(*args: object, **kwargs: object) -> object:
            if (closure := _closure_in(args, kwargs)) is None:
                self._begin(optimizer)  # it may be called past Lightning, and then no hook comes
                self._given(optimizer)
            elif args:
                args = (self._watched_closure(closure, optimizer), *args[1:])
            else:
                kwargs["closure"] = self._watched_closure(closure, optimizer)
            self._outer = optimizer
            result = step(*args, **kwargs)
            self._outer = None
            self._end()
            return result

        optimizer.step = watched  # type: ignore[method-assign, assignment]

    def _watched_closure(self, closure: _Step, optimizer: Optimizer) -> _Step:
        is_first = True  # a line search calls it again, at other weights

        def watched(*args: object, **kwargs: object) -> object:
            nonlocal is_first
            result = closure(*args, **kwargs)
            if is_first:
                self._given(optimizer)
            is_first = False
            return result

        return watched


def _is_setting(value: object) -> bool:
    """Whole numbers are left alone: a sharded optimizer keeps its rank and its number of ranks in them."""
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, float) or (type(value) is Tensor and value.is_floating_point() and not value.dim())


def _state(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> Iterator[tuple[tuple[str, str], Tensor]]:
    for name, parameter in parameters.items():
        entries = getattr(optimizer, "state", {}).get(parameter)
        for entry, value in entries.items() if isinstance(entries, dict) else ():
            if type(value) is Tensor and value.layout == torch.strided:
                yield (name, str(entry)), value


def snapshot(optimizer: Optimizer, parameters: Mapping[str, Tensor], store: DiskStore) -> OptimizerSnapshot:
    settings = [{name: v for name, v in group.items() if _is_setting(v)} for group in optimizer.param_groups]
    state = dict(_state(optimizer, parameters))
    if sum(value.nbytes for value in state.values()) > MAX_STATE_BYTES:
        state = {}
    return OptimizerSnapshot(store.put(pack(settings)), {name: store.put(pack(v)) for name, v in state.items()})


def load(optimizer: Optimizer, saved: OptimizerSnapshot, parameters: Mapping[str, Tensor], store: DiskStore) -> None:
    for group, settings in zip(optimizer.param_groups, cast(list[dict[str, object]], store.get(saved.settings))):
        group.update(settings)
    for name, value in _state(optimizer, parameters):
        if name in saved.state and (theirs := store.tensor(saved.state[name])).shape == value.shape:
            torch_internals.overwrite(value, theirs)
