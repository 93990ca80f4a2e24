"""Tells the optimizers that train the job's models from those that one rank uses for something of its own."""

from collections.abc import Container
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_ddp_guard.core.job import Scheduled
from lightning_ddp_guard.taps import meshes
from lightning_ddp_guard.taps.census import Census

MAX_BATCHES_APART = 16  # a GAN's generator steps once in several
_MAX_PARTS = 16


class _LastStep(NamedTuple):
    epoch: int
    batch: int
    version: int  # of its first tensor, after the step


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in vars(optimizer).get("param_groups", ()) for tensor in group["params"]]


class Optimizers:
    def __init__(self, census: Census) -> None:
        self._census = census
        self.listed: list[Optimizer] = []  # the leading ones, then those of unwrapped modules
        self._leading: list[Optimizer] = []  # every rank steps these together
        self._beside: list[Optimizer] = []
        self._last_steps: WeakKeyDictionary[Optimizer, _LastStep] = WeakKeyDictionary()
        self._local: WeakSet[Optimizer] = WeakSet()
        self._parts: set[int] = set()

    def outermost(self, optimizer: Optimizer) -> Optimizer:
        """ZeRO, SAM and Lookahead keep an optimizer inside their own."""
        if optimizer in self.listed or optimizer in self._last_steps:
            return optimizer
        known = self.listed if id(optimizer) in self._parts else self._census.all(Optimizer)
        return next((outer for outer in known if id(optimizer) in _parts_of(outer)), optimizer)

    def find_those_of(self, parameters: Container[int]) -> None:
        for optimizer in self._census.all(Optimizer):
            if self.outermost(optimizer) is optimizer and holds_any(optimizer, parameters):
                self.lead_with(optimizer)

    def leads(self, optimizer: Optimizer) -> bool:
        return optimizer in self._leading

    def lead_with(self, optimizer: Optimizer) -> bool:
        """Returns whether it takes the place of an earlier one."""
        own = set(map(id, tensors_of(optimizer)))
        kept = [other for other in self._leading if not own.issuperset(map(id, tensors_of(other)))]
        replaces, self._leading = len(kept) < len(self._leading), [*kept, optimizer][-_MAX_PARTS:]
        self._relist()
        return replaces

    def note_other(self, optimizer: Optimizer, epoch: int, count: int) -> bool:
        """After its step. Returns whether it turns out to train a module alongside the loop, batch after batch.

        An attack's optimizer is new each time, a probe's runs between epochs, and an inner loop's model is reset.
        """
        tensors, last = tensors_of(optimizer), self._last_steps.get(optimizer)
        if optimizer in self.listed or optimizer in self._local:
            return False
        if not tensors or not all(isinstance(tensor, nn.Parameter) for tensor in tensors):
            return False
        self._last_steps[optimizer] = _LastStep(epoch, count, tensors[0]._version)
        if last is None or last.version < 0 or last.epoch != epoch or not 0 < count - last.batch <= MAX_BATCHES_APART:
            return False
        if all(map(_is_a_table, tensors)):
            self._local.add(optimizer)
            return False
        self._beside = [*self._beside, optimizer][-_MAX_PARTS:]
        self._relist()
        return True

    def note_writes_since_its_step(self, optimizer: Optimizer) -> None:
        if (last := self._last_steps.get(optimizer)) and tensors_of(optimizer)[0]._version != last.version:
            self._last_steps[optimizer] = last._replace(version=-1)

    def _relist(self) -> None:
        self.listed = [*self._leading, *self._beside]
        self._parts = {part for optimizer in self.listed for part in _parts_of(optimizer)}

    def schedulers(self) -> list[Scheduled]:
        """Whether one steps by batch or by epoch is not known, and need not be: the run's length is not either."""
        found = [one for one in self._census.all(LRScheduler) if vars(one).get("optimizer") in self._leading]
        return [Scheduled(scheduler, each_step=True) for scheduler in found]


def holds_any(optimizer: Optimizer, parameters: Container[int]) -> bool:
    return any(id(tensor) in parameters for tensor in tensors_of(optimizer))


def _is_a_table(tensor: Tensor) -> bool:
    """Whether a step touches few of its rows, as with a latent or a pose for each of this rank's samples."""
    if (gradient := tensor.grad) is None or gradient.dim() < 2 or meshes.is_distributed(gradient):
        return False
    return gradient.is_sparse or 4 * int(gradient.flatten(1).any(1).sum()) <= len(gradient)


def _parts_of(optimizer: Optimizer) -> set[int]:
    values = (value[:_MAX_PARTS] if type(value) is list else [value] for value in vars(optimizer).values())
    return {id(part) for parts in values for part in parts if isinstance(part, Optimizer) and part is not optimizer}
