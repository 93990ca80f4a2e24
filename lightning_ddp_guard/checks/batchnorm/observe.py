"""Notes how many samples each BatchNorm layer sees."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor

from lightning_ddp_guard.checks.batchnorm import layers
from lightning_ddp_guard.checks.batchnorm.judges import LocalLayers, OwnForwards
from lightning_ddp_guard.checks.batchnorm.rules import LossyBatchnormConversion, UnsyncedBatchnorm
from lightning_ddp_guard.checks.batchnorm.settings import BatchNormSettings
from lightning_ddp_guard.core.events import Event, ModelWrapped, Point, WatchedBatchStarts
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import batches, compiler, source, stack
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives
from lightning_ddp_guard.taps.layers import BatchNorm

BATCHES_FOR_THE_REPAIR = 4  # ranks may not have agreed on a layer in the first


class LayerSynchronised(Event):
    """By the repair, which leaves nothing to see on the layer."""

    name: str


class Conversion(Observer):
    rules = (LossyBatchnormConversion,)

    def observe(self, point: Point) -> Iterator[OwnForwards]:
        if point is Point.SETUP and (trainer := self.job.trainer):
            lossy = layers.with_own_forward(self.job.model)
            names = [name for name in lossy if self.settings.considers(LossyBatchnormConversion, name)]
            kind = type(lossy[names[0]]).__name__ if names else ""
            yield OwnForwards(trainer.converts_batchnorm, len(names), names[:3], kind)

    def locate(self, finding: Finding) -> Line | None:
        return source.creation(self.job.model, finding.subject)


class BatchNormInputs(Observer):
    rules = (UnsyncedBatchnorm,)
    among = "data"
    no_evidence = "no training batch was audited"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._measured: set[str] = set()
        self._synchronised: set[str] = set()
        self._samples: dict[str, int] = {}
        self._latest: tuple[str, object] | None = None  # the layer that was last called, and the code of its forward
        self._gathered_input = self._shuffled = False
        self._first_batch = BATCHES_FOR_THE_REPAIR if self.settings.repairs(UnsyncedBatchnorm) else 1
        self.listen(ModelWrapped, self._model_wrapped)
        self.listen(WatchedBatchStarts, self._watch)
        self.listen(LayerSynchronised, lambda layer: self._synchronised.add(layer.name))

    def _model_wrapped(self, _: ModelWrapped) -> None:
        self._layers, self._compiled = layers.unsynced(self.job.model), compiler.is_compiled(self.job.model)

    def _watch(self, watched: WatchedBatchStarts) -> None:
        """Each layer is measured once, when it is first in training mode: a tap can make a model recompile."""
        new = {id(layer): name for name, layer in self._layers.items() if layer.training and name not in self._measured}
        if not new or watched.batch is None or self.in_short_batch or self.progress.count < self._first_batch:
            return
        self._measured.update(new.values())
        self._gathered_input = False
        inputs = {leaf.nbytes for leaf in batches.leaves(watched.batch).values() if _is_rows(leaf)}
        tap_collectives(self.batch_taps, partial(self._note_collective, inputs))
        if not self._compiled:
            self.batch_taps.before(BatchNorm, "__call__", partial(self._note_input, new), in_compiled_code=False)
        elif self.progress.batch_sizes:
            unclaimed = (name for name in new.values() if not layers.claims_to_sync(self._layers[name]))
            self._samples |= dict.fromkeys(unclaimed, min(self.progress.batch_sizes))

    def _note_collective(self, inputs: set[int], call: Collective) -> None:
        """A shuffle gathers inputs, not keys: a part of the batch, maybe as bytes, or images made from it."""
        if self._latest and any(frame.code is self._latest[1] for frame in stack.outward()):
            self._synchronised.add(self._latest[0])
            return
        given = call.given
        if call.operation == "all_gather" and given is not None and not given.requires_grad:
            self._gathered_input |= given.nbytes in inputs or given.dim() > 2
            self._shuffled |= self._gathered_input and self._compiled  # whose layers are not seen

    def _note_input(
        self, names: dict[int, str], layer: BatchNorm, given: object = None, *_: object, **__: object
    ) -> None:
        name = names.get(id(layer))
        if name is not None and layer.training and isinstance(given, Tensor) and given.dim() > 1:
            self._latest = name, getattr(inspect.unwrap(type(layer).forward), "__code__", None)
            self._samples[name] = max(len(given), self._samples.get(name, 0))
            learns = torch.is_grad_enabled() and any(t.requires_grad for t in (given, *layer.parameters()))
            self._shuffled |= self._gathered_input and not learns

    def observe(self, point: Point) -> Iterator[LocalLayers]:
        if point is not Point.BATCH or self.progress.count < self._first_batch:
            return
        local = (name for name in self._samples if name not in self._synchronised)
        samples = {name: self._samples[name] for name in local if self.settings.considers(UnsyncedBatchnorm, name)}
        self._samples = {}
        limit = (self.settings.own(BatchNormSettings) or BatchNormSettings()).min_batch_size
        names = [name for name, size in samples.items() if size < limit] or list(samples)
        fewest, on_cpu = min(samples.values(), default=0), self.job.device.type == "cpu"
        converted = bool(names) and (trainer := self.job.trainer) is not None and trainer.converts_batchnorm
        yield LocalLayers(len(names), names[:3], fewest, self._shuffled, on_cpu, converted)

    def locate(self, finding: Finding) -> Line | None:
        return source.creation(self.job.model, finding.subject) or self.job.line_of("wrap")


def _is_rows(leaf: object) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.dim() > 1 and leaf.layout is torch.strided and not leaf.is_nested
