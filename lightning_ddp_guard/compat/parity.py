"""The private names of Lightning and torch that a parity run needs. Its patches are never undone."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddp_guard.compat.namespaces import NAMESPACES

_DROPOUT_KERNELS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
_NOT_REPLICATED = ("deepspeed", "fsdp", "sharded", "modelparallel", "xla", "colossal", "bagua", "horovod")


def import_what_optimizers_import() -> None:
    """It takes seconds, so do it once before forking."""
    importlib.import_module("torch._dynamo")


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
    if tensor.layout != torch.strided:
        return
    if 0 in tensor.stride() and tensor.numel() > 1:  # expanded, such as position ids: not writable in place
        tensor.data = value.to(tensor)
        return
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(value)


def has_tensors_that_ddp_ignores(model: nn.Module) -> bool:
    return bool(getattr(model, "_ddp_params_and_buffers_to_ignore", None))


def set_rank_of_process(rank: int) -> None:
    """Lightning reads the rank at import, which for a fork was in its parent."""
    for namespace in NAMESPACES:
        namespace.utilities.rank_zero_only.rank = rank


def single_device_strategy(namespace: Any) -> str | None:
    return None if namespace.__version__.startswith("1.") else "auto"


def ddp_strategy_like(namespace: Any, asked: Any, backend: str) -> tuple[Any, str]:
    """The script's DDP strategy for ranks that are already running, and the name of any that it replaces."""
    ddp = namespace.strategies.DDPStrategy
    name = asked if isinstance(asked, str) else " ".join(cls.__name__ for cls in type(asked).__mro__)
    if any(word in name.lower() for word in _NOT_REPLICATED):
        return ddp(process_group_backend=backend), name.split()[0]
    if isinstance(asked, ddp):
        strategy = copy.copy(asked)
        strategy._process_group_backend, strategy._start_method = backend, "popen"
        strategy._accelerator = strategy.parallel_devices = strategy.cluster_environment = None
        return strategy, ""
    options = dict(getattr(asked, "_ddp_kwargs", {}))
    if "find_unused_parameters" in name:
        options["find_unused_parameters"] = name.endswith("true")
    return ddp(process_group_backend=backend, **options), ""


def silent_logger(namespace: Any, folder: str) -> Any:
    """A logger that accepts any call, so that `self.logger.experiment.add_image(...)` still runs."""

    class SilentLogger(namespace.loggers.logger.DummyLogger):
        save_dir = log_dir = root_dir = folder

    return SilentLogger()
