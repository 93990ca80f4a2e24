"""The modules, optimizers, schedulers, scalers and loaders that exist, which a plain loop never lists anywhere."""

import gc
import itertools
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.tap import Taps

Kind = TypeVar("Kind")
_KINDS = (nn.Module, Optimizer, LRScheduler, GradScaler, DataLoader)


class Census:
    """It keeps nothing alive."""

    def __init__(self, taps: Taps) -> None:
        self._members: WeakValueDictionary[int, object] = WeakValueDictionary()
        self.made_at: WeakKeyDictionary[object, Line | None] = WeakKeyDictionary()  # by loader
        for kind in _KINDS:
            taps.before(kind, "__init__", self._note, in_compiled_code=False)
        taps.before(DataLoader, "__init__", self._note_line)
        taps.before(nn.Module, "__setstate__", self._note, in_compiled_code=False)  # a copy, or a loaded one
        for member in search(*_KINDS):
            self._note(member)

    def _note(self, member: object, /, *_: object, **__: object) -> None:
        self._members[id(member)] = member

    def _note_line(self, loader: object, /, *_: object, **__: object) -> None:
        self.made_at[loader] = stack.calling_line()

    def all(self, kind: type[Kind]) -> list[Kind]:
        """In the order in which they were made."""
        members = (reference() for reference in self._members.valuerefs())
        return [member for member in members if isinstance(member, kind)]


def search(*kinds: type) -> list[object]:
    """Through all of Python's objects, so do it once."""
    # No Python code runs while the list lives: another thread could not finish a tuple that the list refers to.
    everything = gc.get_objects()
    wanted = map(issubclass, map(type, everything), itertools.repeat(kinds))
    return list(itertools.compress(everything, wanted))
