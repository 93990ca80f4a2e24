"""Questions about a live `DistributedDataParallel` object."""

import re
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.job import Job, uses_manual_optimization
from lightning_ddp_guard.taps.patches import private
from lightning_ddp_guard.taps.tap import Taps


def has_comm_hook(wrapper: DistributedDataParallel | None) -> bool:
    return bool(getattr(wrapper, "_comm_hooks", None))


def ignored_names(model: nn.Module) -> set[str]:
    """The tensors that DDP was told to leave alone."""
    return {name.lstrip(".") for name in getattr(model, "_ddp_params_and_buffers_to_ignore", ())}


def broadcasts_buffers(job: Job) -> bool:
    """Whether rank 0's buffers replace the others' at each step. Manual optimization does it only once."""
    if job.ddp is None or uses_manual_optimization(job):
        return False
    name = "forward_sync_buffers" if hasattr(job.ddp, "forward_sync_buffers") else "broadcast_buffers"
    return bool(getattr(job.ddp, name))


def after_wrapping(taps: Taps, model: nn.Module, act: Callable[[], None]) -> None:
    """Right after DDP has built its reducer over this model."""

    def wrapped(wrapper: DistributedDataParallel, *_: object, **__: object) -> None:
        if any(module is model for module in wrapper.modules()):
            act()

    taps.after(DistributedDataParallel, "__init__", wrapped)


def after_buffer_broadcast(taps: Taps, wrapper: DistributedDataParallel | None, act: Callable[[], None]) -> None:
    if wrapper is not None:
        taps.after(DistributedDataParallel, "_sync_buffers", lambda this: act() if this is wrapper else None)


def broadcast_buffers_now(wrapper: DistributedDataParallel | None) -> None:
    """Do the broadcast that the next forward owes, for a rank that may never make that forward."""
    if wrapper is not None and wrapper.will_sync_module_buffers():
        private(wrapper, "_sync_buffers")()
        wrapper.require_forward_param_sync = False


def is_in_a_bucket(gradient: Tensor) -> bool:
    """Under `gradient_as_bucket_view`, unless gradients are set to None between steps."""
    return gradient._base is not None or gradient.untyped_storage().nbytes() > gradient.nbytes


def reduced_names(wrapper: DistributedDataParallel, model: nn.Module) -> list[str]:
    """Of the parameters that a reducer which was just built holds, in its order, as `model` calls them."""
    ignored, names = ignored_names(wrapper.module), {id(tensor): name for name, tensor in model.named_parameters()}
    held = ((name, t) for name, t in wrapper.module.named_parameters() if t.requires_grad and name not in ignored)
    return [names.get(id(tensor), name) for name, tensor in held]


def awaited_gradients(wrapper: DistributedDataParallel) -> list[int]:
    """The places of those that the reducer still waits for after a backward pass. It tells the first 100."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except AttributeError:
        raise Unavailable("Reducer._check_reducer_finalized is not in this version") from None
    except RuntimeError as unfinished:
        listed = re.search(r"indices which did not receive grad for rank \d+:([ \d]*)", str(unfinished))
        return [int(place) for place in listed[1].split()] if listed else []
    return []
