"""Random numbers inside a step.

Dropout is switched off, and torch's other draws in training are replayed. For the rest, all processes draw from one
shared stream while loaders keep the rank's own. Processes that leave it in the same state drew the same numbers.
"""

import functools
import gc
import pickle
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ddp_guard.preflight.record import torch_internals
from lightning_ddp_guard.preflight.record.store import digest, pack

_SHARED_SEED = 20_240_229
_DRAWING = re.compile(r"rand(n|int|perm|om)?(_like)?_?|(bernoulli|normal|uniform|multinomial|poisson)_?")
_DROPPING_LAYER = re.compile(r"Dropout|DropPath|StochasticDepth|DropBlock")


def switch_off_dropout_functions() -> None:
    attention: Callable[..., Tensor] = F.scaled_dot_product_attention

    @functools.wraps(attention)
    def without_dropout(*args: object, **kwargs: object) -> Tensor:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    F.scaled_dot_product_attention = without_dropout
    torch_internals.replace_dropout_kernels(lambda input, *_, **__: input)


def switch_off_dropout_layers(model: nn.Module) -> None:
    """For layers that drop inside a fused kernel or with a mask of their own."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
        elif _DROPPING_LAYER.search(type(layer).__name__):
            for name in ("p", "prob", "drop_prob"):
                if isinstance(vars(layer).get(name), float):
                    setattr(layer, name, 0.0)


def seed(value: int, of_torch: bool = True) -> None:
    if of_torch:
        torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


class _GeneratorStates:
    """The global generators, as they are now."""

    def __init__(self) -> None:
        self.torch, self.numpy, self.python = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self.cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        torch.set_rng_state(self.torch)
        np.random.set_state(self.numpy)
        random.setstate(self.python)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)


def stream_state(of_torch: bool = True) -> str:
    states = _GeneratorStates()
    return digest(pack(tuple(vars(states).values()) if of_torch else (states.numpy, states.python)))


class _UnsharedDraws(TorchFunctionMode):
    """Notices draws that bypass the shared stream: from a generator object, or under `fork_rng`."""

    def __init__(self) -> None:
        super().__init__()
        self.paused = self.from_own_generator = self.from_own_torch_generator = self.from_torch = False
        kinds = (np.random.Generator, np.random.RandomState, random.Random)
        shared = (np.random.rand.__self__, random.seed.__self__)  # type: ignore[attr-defined]
        gc.unfreeze()  # a generator may be older than the fork
        self._generators = [g for g in gc.get_objects() if type(g) in kinds and g not in shared]
        self._known = pickle.dumps(self._generators)

    def look(self) -> None:
        before, self._known = self._known, pickle.dumps(self._generators)
        self.from_own_generator |= not self.paused and before != self._known

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not self.paused:
            self.from_own_torch_generator |= kwargs.get("generator") is not None
            self.from_torch |= bool(_DRAWING.fullmatch(getattr(func, "__name__", "")))
        return func(*args, **kwargs)


class SharedRandomStream:
    def __init__(self) -> None:
        self._own: _GeneratorStates | None = None
        self._fresh: dict[bool, str] = {}
        self.is_loading = False
        self._unshared: _UnsharedDraws | None = None

    def share(self, of_torch: bool = True) -> None:
        """Start the shared stream, or start it again."""
        self._own = self._own or _GeneratorStates()
        seed(_SHARED_SEED, of_torch)
        self.count_from_here()

    def stop_sharing(self) -> None:
        if self._own:
            self._own.restore()
        self._own, self._fresh = None, {}

    def count_from_here(self) -> None:
        self._fresh = {whole: stream_state(whole) for whole in (True, False)}

    def draws(self, of_torch: bool = True) -> str:
        state = stream_state(of_torch)
        return "" if state == self._fresh.get(of_torch, state) else state

    def watch_unshared_draws(self) -> None:
        self._unshared = _UnsharedDraws().__enter__()  # for the rest of the process's life

    def take_unshared_draws(self, of_torch: bool) -> bool:
        if (unshared := self._unshared) is None:
            return False
        unshared.look()
        from_torch = unshared.from_own_torch_generator or (unshared.from_torch and not self.draws())
        found = unshared.from_own_generator or (of_torch and from_torch)
        unshared.from_own_generator = unshared.from_own_torch_generator = unshared.from_torch = False
        return found

    def _pause(self, paused: bool) -> None:
        if self._unshared:
            self._unshared.look()
            self._unshared.paused = paused

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Draws in here are not part of the step."""
        was_loading, self.is_loading = self.is_loading, True
        try:
            with nullcontext() if was_loading or self._own is None else self._on_the_own_stream(self._own):
                yield
        finally:
            self.is_loading = was_loading

    @contextmanager
    def _on_the_own_stream(self, own: _GeneratorStates) -> Iterator[None]:
        shared = _GeneratorStates()
        own.restore()
        self._pause(True)
        try:
            yield
        finally:
            self._pause(False)
            self._own = _GeneratorStates()
            shared.restore()
