"""A model's buffers and tensor attributes."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.taps import ddp, memory
from lightning_ddp_guard.taps.layers import NormWithStatistics

MAX_ATTRIBUTE_BYTES = 256 << 20  # anything larger is data
_NO_STATE = {*vars(nn.Module()), "_example_input_array"}


class Held(Frozen):
    tensor: Tensor
    is_buffer: bool
    owner: nn.Module

    @property
    def libraries(self) -> list[str]:
        return sorted({cls.__module__.partition(".")[0] for cls in type(self.owner).__mro__})


def held_state(model: nn.Module) -> dict[str, Held]:
    """Looked up afresh each time, since buffers may be made late or rebound."""
    found, ignored = dict[str, Held](), ddp.ignored_names(model)
    for prefix, module in model.named_modules():
        if not (isinstance(module, NormWithStatistics | Metric) or type(module).__module__.startswith("torch.ao.")):
            found.update((f"{prefix}.{name}".lstrip("."), held) for name, held in _held_by(module))
    return {name: held for name, held in found.items() if name not in ignored and _is_readable(held)}


def _held_by(module: nn.Module) -> Iterator[tuple[str, Held]]:
    for name, buffer in module.named_buffers(recurse=False) if module._buffers else ():
        yield name, Held(buffer, True, module)
    for name, value in vars(module).items():
        if name not in _NO_STATE and isinstance(value, Tensor) and not value.requires_grad:
            yield name, Held(value, False, module)


def _is_readable(held: Held) -> bool:
    tensor = held.tensor
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    if not tensor.untyped_storage().nbytes() and tensor.numel():  # a view of weights that FSDP1 has freed
        return False
    return (held.is_buffer or tensor.nbytes <= MAX_ATTRIBUTE_BYTES) and not memory.is_large_mapping(tensor)


def counts_ranks(tensor: Tensor) -> bool:
    """Whether this looks like the labels or mask of a gathered batch, which differ by design."""
    if tensor.dtype == torch.bool or not tensor.numel():
        return True
    if tensor.is_floating_point() or tensor.is_complex():
        return False
    return len(memory.thinned(tensor, 1 << 14).flatten().long().diff().unique()) <= 2
