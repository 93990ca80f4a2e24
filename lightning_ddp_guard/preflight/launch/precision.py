"""Running a 16-bit script in float32.

A loss scale overflows at other steps on the ranks than in one process, 16-bit rounding is as large as a small
fault, and `cudnn.benchmark` picks its kernels by the batch size. None of that is a fault of the script.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

import torch
from torch import Tensor

from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.preflight.record import torch_internals
from lightning_ddp_guard.preflight.record.batches import tensors_in

_AUTOCAST, _SCALING, _TENSORS, _BENCHMARK = "autocast", "loss scaling", "16-bit tensors", "cudnn.benchmark"
_16_BITS = (torch.float16, torch.bfloat16)


def _is_reduced(precision: object) -> bool:
    return precision is not None and not str(precision).startswith(("32", "64"))


class FullPrecision:
    """Patches one child process for good, and notes in `switched_off` what the script had asked for."""

    def __init__(self) -> None:
        self.switched_off: set[str] = set()

    @property
    def changed_dtypes_or_scaling(self) -> bool:
        return bool(self.switched_off - {_BENCHMARK})

    def note_16_bit_tensors(self) -> None:
        self.switched_off.add(_TENSORS)

    def patch_torch(self) -> None:
        torch_internals.disable_grad_scalers(lambda: self.switched_off.add(_SCALING))
        torch_internals.disable_cudnn_benchmark(lambda: self.switched_off.add(_BENCHMARK))
        self._disable_autocast()

        def to_float32(tensor: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
            self.switched_off.add(_TENSORS)
            return tensor.to(torch.float32, memory_format=memory_format)

        for name in ("half", "bfloat16"):
            setattr(Tensor, name, to_float32)

    def _disable_autocast(self) -> None:
        set_enabled: Callable[..., None] = torch.set_autocast_enabled
        initialise = torch.autocast.__init__

        # Every autocast block calls this on entry, also a decorator that was made before the fork.
        def stay_disabled(*args: object) -> None:
            if args[-1]:
                self.switched_off.add(_AUTOCAST)
            set_enabled(*args[:-1], False)

        # Without a GPU, a block for CUDA disables itself before it gets that far.
        @functools.wraps(initialise)
        def note_request(
            block: torch.autocast,
            device_type: str,
            dtype: torch.dtype | None = None,
            enabled: bool = True,
            cache_enabled: bool | None = None,
        ) -> None:
            if enabled:
                self.switched_off.add(_AUTOCAST)
            initialise(block, device_type, dtype, False, cache_enabled)

        vars(torch)["set_autocast_enabled"] = stay_disabled
        torch.autocast.__init__ = note_request  # type: ignore[method-assign, assignment]

    def trainer_arguments(self, asked: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in asked.items() if name != "precision" or not _is_reduced(value)}

    def patch_trainer(self, namespace: ModuleType, trainer: Trainer, asked_precision: object) -> None:
        strategy = trainer.strategy
        # A mixed-precision plugin stays, with whatever a subclass adds: its autocast and its scaler are off.
        if _is_reduced(trainer.precision) and not internals.is_mixed_precision(strategy.precision_plugin):
            asked_precision = trainer.precision
            internals.use_plain_precision_plugin(namespace, trainer)
        if _is_reduced(asked_precision):
            self.switched_off.add(_TENSORS if str(asked_precision).endswith("-true") else _AUTOCAST)
        if str(asked_precision) in ("16", "16-mixed"):  # scripts read the scaler, to log its scale
            vars(strategy.precision_plugin)["scaler"] = torch.GradScaler("cpu")
        setup: Callable[..., None] = strategy.setup
        batch_to_device: Callable[..., object] = strategy.batch_to_device

        def upcast_model_and_set_up(*args: object, **kwargs: object) -> None:
            model = trainer.lightning_module
            self._upcast([*model.parameters(), *model.buffers()])
            if model.dtype in _16_BITS:
                model.float()  # steps cast to self.dtype, which Lightning keeps apart from the weights
            setup(*args, **kwargs)

        def upcast_batch(*args: object, **kwargs: object) -> object:
            batch = batch_to_device(*args, **kwargs)
            self._upcast(tensors_in(batch))
            return batch

        vars(strategy).update(setup=upcast_model_and_set_up, batch_to_device=upcast_batch)

    def _upcast(self, tensors: Iterable[Tensor]) -> None:
        """In place, so that it works in any container and tied weights stay tied."""
        for tensor in tensors:
            if tensor.dtype in _16_BITS:
                self.switched_off.add(_TENSORS)
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.float()
