"""The observer of the one process, which gets the ranks' samples and rank 0's weights."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddp_guard.compat import parity as compat
from lightning_ddp_guard.parity import loaders
from lightning_ddp_guard.parity.observer import Observer
from lightning_ddp_guard.parity.records import NotComparable

_NUDGE = 5e-6
_SHARE_NUDGED_IN_16_BITS = 0.01
_SAME_ON_ANY_SIZE = "Make it independent of the number of ranks."


class Replayer(Observer):
    _loaders_seen = 0

    def attach(self, trainer: Any) -> None:
        super().attach(trainer)
        all_gather = trainer.strategy.all_gather

        def gather_from_one(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self.trace.called_all_gather = True
            # One process loses no gradient in a gather, even where it stands in for a group.
            return tensor[None] if self.seat.plan.group_of_one else all_gather(tensor, *args, **kwargs)

        trainer.strategy.all_gather = gather_from_one

    def stand_in_for(self, loader: Any) -> Any:
        index, plan = self._loaders_seen, self.seat.plan
        self._loaders_seen += 1
        if any(index >= len(trace.loaders) for trace in plan.recorded):
            raise NotComparable(f"The number of loaders differs in one process. {_SAME_ON_ANY_SIZE}")
        logs = [trace.loaders[index] for trace in plan.recorded]
        replay = loaders.Replay(loader, logs, plan.split_validation, self.store, self.randomness, self.trace)
        return loaders.StandIn(loader, replay.length(), replay.batches)

    def before_batch(self, index: int) -> None:
        recorded = self.seat.plan.recorded
        if index >= len(recorded[0].accumulation):
            self.finish()
        self.trainer.accumulate_grad_batches = recorded[0].accumulation[index]
        if index == 0:
            sizes = [batch.size for log in recorded[0].loaders for batches in log.passes for batch in batches]
            self._widen_batch_size(sizes[0] if sizes else 0, len(recorded))

    def _widen_batch_size(self, size: int, ranks: int) -> None:
        """A step may use its configured batch size, which for one process is `ranks` times larger."""
        owners = [*self.trainer.lightning_module.modules(), self.trainer.datamodule]
        for owner in (owner for owner in owners if owner is not None):
            for settings in (vars(owner), getattr(owner, "hparams", None)):
                if isinstance(settings, MutableMapping):
                    for name, value in list(settings.items()):
                        if "batch_size" in str(name) and type(value) is int and value == size:
                            settings[name] = size * ranks

    def equalise(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        with self.randomness.loading():
            self._load(point, tensors)

    def _load(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        nudge = self.seat.plan.measure_noise and point != "validation"
        for name, key in self.seat.plan.recorded[0].weights.get(point, {}).items():
            value, tensor = self.store.get(key), tensors.get(name)
            if tensor is None or tensor.shape != value.shape:
                self.trace.doubts.append(f"The shape of {name} differs in one process. {_SAME_ON_ANY_SIZE}")
            elif nudge and isinstance(tensor, nn.Parameter) and value.is_floating_point():
                compat.overwrite(tensor, _nudged(value))
            else:
                compat.overwrite(tensor, value)


def _nudged(weights: Tensor) -> Tensor:
    """Slightly other weights. How far the gradient moves shows how much the model amplifies rounding."""
    epsilon = torch.finfo(weights.dtype).eps
    if epsilon > _NUDGE:
        return torch.where(torch.rand(weights.shape) < _SHARE_NUDGED_IN_16_BITS, weights * (1 + epsilon), weights)
    return weights * (1 + min(_NUDGE, 100 * epsilon) * torch.randn_like(weights))
