"""The private names of torch that a run needs. Its patches are never undone."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_ddp_guard.taps.memory import local_shard

_DROPOUT_KERNELS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")


def replace_dropout_kernels(replacement: Callable[..., Tensor]) -> None:
    """Below `torch.nn.functional`, so that it does not matter how or when a script imported that."""
    for owner in (torch, torch._VF):
        for name in _DROPOUT_KERNELS:
            setattr(owner, name, replacement)
            setattr(owner, f"{name}_", replacement)


def make_gather_gradients_contiguous() -> None:
    """On gloo the backward pass of torch's differentiable gather misreads a strided gradient."""
    gather = getattr(importlib.import_module("torch.distributed.nn.functional"), "_AllGather", None)
    if gather is not None:
        backward = gather.backward
        gather.backward = staticmethod(lambda ctx, *parts: backward(ctx, *(p.contiguous() for p in parts)))


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Without telling autograd, which may hold the tensor for a later backward pass."""
    if (tensor := local_shard(tensor)).layout != torch.strided:
        return
    if 0 in tensor.stride() and tensor.numel() > 1:  # expanded, such as position ids: not writable in place
        tensor.data = value.to(tensor)
        return
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(value)


def has_tensors_that_ddp_ignores(model: nn.Module) -> bool:
    return bool(getattr(model, "_ddp_params_and_buffers_to_ignore", None))


def disable_grad_scalers(when_asked: Callable[[], None]) -> None:
    """On the class, so that it holds for subclasses and for scalers that were made before the fork."""

    def get(scaler: object) -> bool:
        if vars(scaler).get("_enabled"):
            when_asked()
        return False

    def put(scaler: object, enabled: bool) -> None:
        if enabled:
            when_asked()

    torch.GradScaler._enabled = property(get, put)  # type: ignore[assignment]


def disable_cudnn_benchmark(when_asked: Callable[[], None]) -> None:
    """Whenever the script sets it: as an attribute, or with `cudnn.flags`."""
    set_benchmark = torch._C._set_cudnn_benchmark

    def stay_off(arg: bool) -> None:
        if arg:
            when_asked()
        set_benchmark(False)

    stay_off(torch.backends.cudnn.benchmark)
    torch._C._set_cudnn_benchmark = vars(type(torch.backends.cudnn))["benchmark"].setter = stay_off
