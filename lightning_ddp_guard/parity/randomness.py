"""Random numbers inside a step.

Dropout is switched off. For the rest, all processes draw from one shared stream while loaders keep the
rank's own. Processes that leave the shared stream in the same state drew the same numbers.
"""

import functools
import gc
import pickle
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_ddp_guard.compat import parity as compat
from lightning_ddp_guard.parity.store import digest, pack

_SHARED_SEED = 20_240_229
_DRAWING = re.compile(r"rand(n|int|perm|om)?(_like)?_?|(bernoulli|normal|uniform|multinomial|poisson)_?")
_DROPPING_LAYER = re.compile(r"Dropout|DropPath|StochasticDepth|DropBlock")


def switch_off_dropout_functions() -> None:
    attention: Callable[..., Any] = F.scaled_dot_product_attention

    @functools.wraps(attention)
    def without_dropout(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    F.scaled_dot_product_attention = without_dropout
    compat.replace_dropout_kernels(lambda input, *_, **__: input)


def switch_off_dropout_layers(model: nn.Module) -> None:
    """For layers that drop inside a fused kernel or with a mask of their own."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
        elif _DROPPING_LAYER.search(type(layer).__name__):
            for name in ("p", "prob", "drop_prob"):
                if isinstance(vars(layer).get(name), float):
                    setattr(layer, name, 0.0)


def seed(value: int) -> None:
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def _states() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return torch.get_rng_state(), np.random.get_state(), random.getstate(), on_gpu


def _restore(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
    if states[3] is not None:
        torch.cuda.set_rng_state(states[3])


def stream_state() -> str:
    return digest(pack(_states()))


class _PrivateDraws(TorchFunctionMode):
    """Notices draws that bypass the shared stream: from a generator object, or under `fork_rng`."""

    def __init__(self) -> None:
        super().__init__()
        self.paused = self.from_own_generator = self.from_torch = False
        kinds = (np.random.Generator, np.random.RandomState, random.Random)
        shared = (np.random.rand.__self__, random.seed.__self__)  # type: ignore[attr-defined]
        self._generators = [g for g in gc.get_objects() if type(g) in kinds and g not in shared]
        self._known = pickle.dumps(self._generators)

    def look(self) -> None:
        before, self._known = self._known, pickle.dumps(self._generators)
        self.from_own_generator |= not self.paused and before != self._known

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.paused:
            self.from_own_generator |= kwargs.get("generator") is not None
            self.from_torch |= bool(_DRAWING.fullmatch(getattr(func, "__name__", "")))
        return func(*args, **kwargs)


class Randomness:
    def __init__(self) -> None:
        self._own: tuple[Any, ...] | None = None
        self._fresh = ""
        self._private: _PrivateDraws | None = None

    def share(self) -> None:
        """Start the shared stream, or start it again."""
        self._own = self._own or _states()
        seed(_SHARED_SEED)
        self._fresh = stream_state()

    def draws(self) -> str:
        state = stream_state()
        return "" if state == self._fresh else state

    def watch_private_draws(self) -> None:
        self._private = _PrivateDraws()
        self._private.__enter__()  # for the rest of the process's life

    def take_private_draws(self) -> bool:
        if (private := self._private) is None:
            return False
        private.look()
        found = private.from_own_generator or (private.from_torch and not self.draws())
        private.from_own_generator = private.from_torch = False
        return found

    def _pause(self, paused: bool) -> None:
        if self._private:
            self._private.look()
            self._private.paused = paused

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Draws in here are not part of the step."""
        if self._own is None:
            yield
            return
        shared = _states()
        _restore(self._own)
        self._pause(True)
        try:
            yield
        finally:
            self._pause(False)
            self._own = _states()
            _restore(shared)
