"""The callback of the one process, which gets the ranks' samples and rank 0's weights and optimizers."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping

import torch
from torch import Tensor, nn

from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.preflight.record import loaders, optimizers, torch_internals
from lightning_ddp_guard.preflight.record.callback import RecordingCallback
from lightning_ddp_guard.preflight.record.joining import LoaderReplay
from lightning_ddp_guard.preflight.record.records import NotComparable

_NUDGE = 5e-6
_SHARE_NUDGED_IN_16_BITS = 0.01
_SAME_ON_ANY_SIZE = "Make it independent of the number of ranks."


class OneProcessReplayer(RecordingCallback):
    _loaders_seen = 0

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        all_gather: Callable[..., Tensor] = trainer.strategy.all_gather

        def gather_from_one(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
            self.record.called_all_gather = True
            # One process loses no gradient in a gather, even where it stands in for a group.
            return tensor[None] if self.spec.run.with_process_group else all_gather(tensor, *args, **kwargs)

        trainer.strategy.all_gather = gather_from_one  # type: ignore[method-assign]

    def wrap_loader(self, loader: Iterable[object]) -> Iterable[object]:
        index, run = self._loaders_seen, self.spec.run
        self._loaders_seen += 1
        if any(index >= len(record.loaders) for record in run.recorded):
            raise NotComparable(f"The number of loaders differs in one process. {_SAME_ON_ANY_SIZE}")
        logs = [record.loaders[index] for record in run.recorded]
        replay = LoaderReplay(loader, logs, run, self.store, self.randomness, self.record)
        return loaders.LoaderProxy(loader, replay.length(), replay.batches)

    def before_batch(self, index: int) -> None:
        recorded = self.spec.run.recorded
        if index >= len(recorded[0].accumulation):
            self.finish()
        self.trainer.accumulate_grad_batches = recorded[0].accumulation[index]
        if index == 0:
            sizes = [batch.size for log in recorded[0].loaders for batches in log.passes for batch in batches]
            self._scale_batch_size(sizes[0] if sizes else 0, len(recorded))

    def _scale_batch_size(self, size: int, ranks: int) -> None:
        """A step may use its configured batch size, which for one process is `ranks` times larger."""
        owners = [*self.trainer.lightning_module.modules(), getattr(self.trainer, "datamodule", None)]
        for owner in (owner for owner in owners if owner is not None):
            for attributes in (vars(owner), getattr(owner, "hparams", None)):
                if isinstance(attributes, MutableMapping):
                    for name, value in list(attributes.items()):
                        if "batch_size" in str(name) and type(value) is int and value == size:
                            attributes[name] = size * ranks

    def sync_weights(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        with self.randomness.loading():
            self._load(point, tensors)

    def sync_optimizers(self, point: str) -> None:
        for optimizer, snapshot in zip(self.trainer.optimizers, self.spec.run.recorded[0].optimizers.get(point, [])):
            optimizers.load(optimizer, snapshot, self.parameters(), self.store)

    def _load(self, point: str, tensors: Mapping[str, Tensor]) -> None:
        nudge = self.spec.run.measure_noise and point != "validation"
        for name, key in self.spec.run.recorded[0].weights.get(point, {}).items():
            value, tensor = self.store.tensor(key), tensors.get(name)
            if tensor is None or tensor.shape != value.shape:
                self.record.inconclusive_reasons.append(
                    f"The shape of {name} differs in one process. {_SAME_ON_ANY_SIZE}"
                )
            elif nudge and isinstance(tensor, nn.Parameter) and value.is_floating_point():
                torch_internals.overwrite(tensor, _nudged(value))
            else:
                torch_internals.overwrite(tensor, value)


def _nudged(weights: Tensor) -> Tensor:
    """Slightly other weights. How far the gradient moves shows how much the model amplifies rounding."""
    epsilon = torch.finfo(weights.dtype).eps
    if epsilon > _NUDGE:
        return torch.where(torch.rand(weights.shape) < _SHARE_NUDGED_IN_16_BITS, weights * (1 + epsilon), weights)
    return weights * (1 + min(_NUDGE, 100 * epsilon) * torch.randn_like(weights))
