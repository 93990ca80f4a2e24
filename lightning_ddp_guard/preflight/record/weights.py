"""Rank 0's weights and optimizers at each point of a run, which one process then takes over."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddp_guard.preflight.record import optimizers, torch_internals
from lightning_ddp_guard.preflight.record.records import ProcessRecord, ProcessSpec, TensorKeys
from lightning_ddp_guard.preflight.record.sharding import whole
from lightning_ddp_guard.preflight.record.store import DiskStore, digest, pack
from lightning_ddp_guard.taps.meshes import is_distributed

SAME_ON_ANY_SIZE = "Make it independent of the number of ranks."
_NUDGE = 5e-6
_SHARE_NUDGED_IN_16_BITS = 0.01


class Weights:
    def __init__(self, spec: ProcessSpec, record: ProcessRecord, store: DiskStore) -> None:
        self._run, self._rank, self._record, self._store = spec.run, spec.rank, record, store
        self._noise = torch.Generator().manual_seed(0)

    def keys_of(self, tensors: Mapping[str, Tensor]) -> TensorKeys:
        """Of the other ranks it is enough to know whether they agree with rank 0."""
        keep = self._store.put if self._rank == 0 else digest
        return {name: keep(pack(whole(tensor).detach().to_dense())) for name, tensor in tensors.items()}

    def sync(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        if self._run.recorded:
            self._load(point, tensors)
        elif self._rank == 0 or any(map(is_distributed, tensors.values())):  # which all ranks must gather
            self._record.weights[point] = self.keys_of(tensors)

    def sync_optimizers(self, point: str, stepping: Sequence[Optimizer], parameters: Mapping[str, Tensor]) -> None:
        if self._run.recorded:
            for optimizer, snapshot in zip(stepping, self._run.recorded[0].optimizers.get(point, [])):
                optimizers.load(optimizer, snapshot, parameters, self._store)
        elif self._rank == 0:
            self._record.optimizers[point] = [optimizers.snapshot(one, parameters, self._store) for one in stepping]

    def _load(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        for name, key in self._run.recorded[0].weights.get(point, {}).items():
            value, tensor = self._store.tensor(key), tensors.get(name)
            if tensor is None or tensor.shape != value.shape:
                reason = f"The shape of {name} differs in one process. {SAME_ON_ANY_SIZE}"
                self._record.inconclusive_reasons.append(reason)
            elif isinstance(tensor, nn.Parameter) and value.is_floating_point():
                torch_internals.overwrite(tensor, self._as_asked(value, point))
            else:
                torch_internals.overwrite(tensor, value)

    def _as_asked(self, weights: Tensor, point: str) -> Tensor:
        if self._run.other_weights:
            return -weights
        return self._nudged(weights) if self._run.measure_noise and point != "validation" else weights

    def _nudged(self, weights: Tensor) -> Tensor:
        """Slightly other weights. How far the gradient moves shows how much the model amplifies rounding."""
        epsilon = torch.finfo(weights.dtype).eps
        if epsilon > _NUDGE:
            chosen = torch.rand(weights.shape, generator=self._noise) < _SHARE_NUDGED_IN_16_BITS
            return torch.where(chosen, weights * (1 + epsilon), weights)
        return weights * (
            1 + min(_NUDGE, 100 * epsilon) * torch.randn(weights.shape, generator=self._noise).to(weights)
        )
