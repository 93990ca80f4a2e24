"""Whatever a script puts on a GPU stays on the CPU."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from lightning_ddp_guard.blocks.batchnorm import SynchronisedStatistics
from lightning_ddp_guard.taps.layers import BatchNorm

_STAY = (Tensor.cuda, Tensor.pin_memory, Tensor.record_stream)
_TAKE_A_DEVICE = {Tensor.to: 1, torch._C._nn._parse_to: 0}  # at this place


def on_host(device: object) -> object:
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "cpu" if is_gpu else device


class _HostOnly(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in _STAY:
            return args[0]
        if func is torch.device and args and type(args[0]) is int:
            return func("cuda", args[0])
        if func is Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(".cuda", ""), *args[2:])
        elif (place := _TAKE_A_DEVICE.get(func)) is not None and place < len(args):
            args = (*args[:place], on_host(args[place]), *args[place + 1 :])
        if kwargs and func is not torch.device:
            kwargs = {key: on_host(v) if key == "device" else v for key, v in kwargs.items() if key != "pin_memory"}
        return func(*args, **kwargs or {})


def _on_the_host(call: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(call)
    def inside(*args: object, **kwargs: object) -> object:
        with _HostOnly():
            return call(*args, **kwargs)

    return inside


def change_arguments(owner: type, change: Callable[[dict[str, object]], object]) -> None:
    """Of a constructor. `change` edits those that were given, by name."""
    initialise: Callable[..., None] = owner.__init__  # type: ignore[misc]
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def changed(*args: object, **kwargs: object) -> None:
        bound = signature.bind(*args, **kwargs)
        change(bound.arguments)
        initialise(*bound.args, **bound.kwargs)

    owner.__init__ = changed  # type: ignore[misc]


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)

    def __call__(cls, device: object = "cpu") -> torch.Generator:
        return torch._C.Generator(on_host(device))  # type: ignore[arg-type]


def _synchronised_forward(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    with SynchronisedStatistics(layer.process_group):
        return BatchNorm.forward(layer, input)


def _without_capture(given: dict[str, object]) -> None:
    if isinstance(defaults := given["defaults"], dict) and defaults.get("capturable"):
        defaults["capturable"] = False


def install() -> None:
    _HostOnly().__enter__()
    # A mode belongs to one thread, and is off inside the call that it handles, as a backward pass is.
    threading.Thread.run = _on_the_host(threading.Thread.run)  # type: ignore[method-assign, assignment]
    vars(torch.autograd)["_engine_run_backward"] = _on_the_host(torch.autograd._engine_run_backward)
    vars(torch)["Generator"] = _AnyGenerator("Generator", (), {})
    torch.serialization.register_package(0, lambda _: None, lambda data, at: data if at.startswith("cuda") else None)
    change_arguments(DeviceContext, lambda given: given.update(device=on_host(given["device"])))
    change_arguments(DistributedDataParallel, lambda given: given.update(device_ids=None, output_device=None))
    change_arguments(Optimizer, _without_capture)
    nn.SyncBatchNorm.forward = _synchronised_forward  # type: ignore[method-assign, assignment]
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None  # type: ignore[method-assign]
