"""Questions about the strategy and the live `DistributedDataParallel` object."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.namespaces import classes
from lightning_ddp_guard.compat.patches import Patches, private


def wrapper_of(trainer: Any) -> DistributedDataParallel | None:
    model = trainer.strategy.model
    return model if isinstance(model, DistributedDataParallel) else None


def why_no_replicas(trainer: Any) -> str:
    """Empty where every rank holds the whole model."""
    strategy = trainer.strategy
    plain = classes("strategies.DDPStrategy") + classes("strategies.DDPSpawnStrategy")
    if not isinstance(strategy, plain) or isinstance(strategy, classes("strategies.DeepSpeedStrategy")):
        return f"ranks are not full replicas under {type(strategy).__name__}"
    if any(getattr(strategy, "_ddp_kwargs", {}).get(name) for name in ("process_group", "device_mesh")):
        return "ranks are not full replicas when DDP runs on a group of its own"
    return ""


def why_data_is_shared(trainer: Any) -> str:
    """Empty where every rank is meant to get samples of its own."""
    replicas = (getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
    if replicas is not None and replicas < trainer.world_size:
        return "ranks are not full replicas under model parallelism, and share their batches"
    return ""


def uses_local_sgd(trainer: Any) -> bool:
    parts = [getattr(trainer.strategy, "_ddp_comm_state", None), *trainer.optimizers]
    return any(cls.__name__.startswith("PostLocalSGD") for part in parts for cls in type(part).__mro__)


def has_comm_hook(trainer: Any) -> bool:
    return bool(getattr(wrapper_of(trainer), "_comm_hooks", None))


def ignored_names(module: Any) -> set[str]:
    """The tensors that DDP was told to leave alone."""
    return {name.lstrip(".") for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ())}


def broadcasts_buffers(trainer: Any) -> bool:
    """Whether rank 0's buffers replace the others' at each step. Manual optimization does it only once."""
    wrapper = wrapper_of(trainer)
    if wrapper is None or not trainer.lightning_module.automatic_optimization:
        return False
    name = "forward_sync_buffers" if hasattr(wrapper, "forward_sync_buffers") else "broadcast_buffers"
    return bool(getattr(wrapper, name))


def after_buffer_broadcast(trainer: Any, patches: Patches, act: Callable[[], None]) -> None:
    def broadcast(original: Callable[[], None]) -> None:
        original()
        act()

    if (wrapper := wrapper_of(trainer)) is not None:
        patches.wrap(wrapper, "_sync_buffers", broadcast)


def broadcast_buffers_now(trainer: Any) -> None:
    """Do the broadcast that the next forward owes, for a rank that may never make that forward."""
    wrapper = wrapper_of(trainer)
    if wrapper is not None and wrapper.will_sync_module_buffers():
        private(wrapper, "_sync_buffers")()
        wrapper.require_forward_param_sync = False


def backward_syncs(trainer: Any) -> bool:
    """Whether a backward pass made now takes part in the all-reduce."""
    wrapper = wrapper_of(trainer)
    return wrapper is not None and wrapper.require_backward_grad_sync


def converts_batchnorm(trainer: Any) -> bool:
    """Whether `sync_batchnorm=True` asked for torch's own conversion."""
    name = type(getattr(trainer.strategy, "_layer_sync", None)).__name__
    return name in ("TorchSyncBatchNorm", "NativeSyncBatchNorm")


def cancel_batchnorm_conversion(trainer: Any, patches: Patches) -> None:
    patches.set(trainer.strategy, "_layer_sync", None)
