"""Notes how many samples each BatchNorm layer sees."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard.checks.batchnorm import layers, rules
from lightning_ddp_guard.checks.batchnorm.rules import Layers, LossyBatchnormConversion, UnsyncedBatchnorm
from lightning_ddp_guard.checks.batchnorm.settings import BatchNormSettings
from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.compat.layers import is_compiled
from lightning_ddp_guard.compat.patches import Patches
from lightning_ddp_guard.compat.process_group import Collective, tap_collectives
from lightning_ddp_guard.runtime import batches
from lightning_ddp_guard.runtime.check import BATCH, SETUP, Check, Judgement, Passed, Skipped


class LocalBatchNorm(Check):
    rules = (UnsyncedBatchnorm, LossyBatchnormConversion)
    no_evidence = "no training batch was audited"

    def attach(self) -> None:
        self.settings = self.settings or BatchNormSettings()
        self._layers = layers.unsynced(self.run.module)
        self._measured: set[str] = set()
        self._samples: dict[str, int] = {}
        self._gathered_input = self._shuffled = False
        self._batch: Any = None

    def model_wrapped(self) -> None:
        self._layers = layers.unsynced(self.run.module)
        self._compiled = is_compiled(self.run.module)

    def batch_starts(self, batch: Any) -> None:
        self._batch = batch

    def before_backward(self, loss: Tensor) -> None:
        self._batch = None  # its memory must not outlive the step

    def watch(self, patches: Patches) -> None:
        """Each layer is measured once, when it is first in training mode: hooks can make a model recompile."""
        run = self.run
        if run.trainer.is_last_batch and run.position.batch > 0:
            return  # it may be short
        new = {name: layer for name, layer in self._layers.items() if layer.training and name not in self._measured}
        if not new:
            return
        self._measured |= set(new)
        self._gathered_input = False
        leaves = batches.leaves(self._batch).values()
        inputs = {leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor) and _is_rows(leaf)}
        tap_collectives(patches, run.shielded(self, partial(self._note_collective, inputs)))
        for name, layer in new.items():
            if self._compiled:
                self._samples |= {name: min(run.batch_sizes)} if run.batch_sizes else {}
            else:
                patches.defer(layer.register_forward_pre_hook(partial(_note, self, name)).remove)

    def _note_collective(self, inputs: set[int], call: Collective) -> None:
        """A shuffle gathers inputs, not keys: a part of the batch, maybe as bytes, or images made from it."""
        given = call.given
        if call.operation == "all_gather" and not given.requires_grad and (given.nbytes in inputs or given.dim() > 2):
            self._gathered_input = True
            self._shuffled |= self._compiled  # whose layers are not hooked

    def note_input(self, name: str, layer: Any, args: tuple[Any, ...]) -> None:
        if layer.training and args and isinstance(args[0], Tensor) and args[0].dim() > 1:
            self._samples[name] = max(len(args[0]), self._samples.get(name, 0))
            learns = torch.is_grad_enabled() and (
                args[0].requires_grad or any(p.requires_grad for p in layer.parameters())
            )
            self._shuffled |= self._gathered_input and not learns

    def observe(self, point: str) -> Layers | dict[str, Any] | None:
        if point == SETUP:
            lossy = layers.with_own_forward(self.run.module)
            names = [name for name in lossy if self.considers(LossyBatchnormConversion, name)]
            kind = type(lossy[names[0]]).__name__ if names else ""
            return {
                "converts": ddp.converts_batchnorm(self.run.trainer),
                "names": names * (self.run.rank == 0),
                "kind": kind,
            }
        if point != BATCH:
            return None
        samples = {name: size for name, size in self._samples.items() if self.considers(UnsyncedBatchnorm, name)}
        self._samples = {}
        small = [name for name, size in samples.items() if size < self.settings.min_batch_size]
        return Layers(
            count=len(samples),
            small=(small or list(samples))[:3],
            small_count=len(small),
            samples=min(samples.values(), default=0),
            shuffled=self._shuffled,
        )

    def judge(self, point: str, records: list[Any]) -> Judgement:
        if point == SETUP:
            if not records[0]["converts"]:
                yield Skipped(LossyBatchnormConversion, "torch's conversion is not in use")
            elif records[0]["names"]:
                yield rules.lossy_conversion(records[0]["names"], records[0]["kind"])
            else:
                yield Passed(LossyBatchnormConversion)
        elif all(record["shuffled"] for record in records):
            yield Passed(UnsyncedBatchnorm, "BatchNorm is shuffled across ranks, as in MoCo")
        elif any(record["count"] for record in records):
            on_cpu = self.run.trainer.strategy.root_device.type == "cpu"
            yield rules.unsynced_batchnorm(records, self.settings, on_cpu)
        else:
            yield Passed(UnsyncedBatchnorm)


def _is_rows(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.layout is torch.strided and not tensor.is_nested


def _note(check: LocalBatchNorm, name: str, layer: Any, args: tuple[Any, ...]) -> None:
    if not torch.compiler.is_compiling():
        check.run.shielded(check, check.note_input)(name, layer, args)
