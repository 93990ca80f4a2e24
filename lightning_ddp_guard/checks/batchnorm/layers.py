"""Sorting a model's BatchNorm layers."""

from torch import nn

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.taps.layers import BatchNorm


def unsynced(model: nn.Module) -> dict[str, BatchNorm]:
    """Libraries' own synchronised layers are known by their names."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and not any("Sync" in cls.__name__ for cls in type(layer).__mro__)
    }


def with_own_forward(model: nn.Module) -> dict[str, nn.Module]:
    stock = (BatchNorm.forward, nn.SyncBatchNorm.forward)
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and _written_class(layer).forward not in (*stock, SyncBatchNorm.forward)
    }


def _written_class(layer: nn.Module) -> type[nn.Module]:
    return (layer.converted_from if isinstance(layer, SyncBatchNorm) else None) or type(layer)
