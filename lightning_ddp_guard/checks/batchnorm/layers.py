"""Sorting a model's BatchNorm layers."""

from torch import nn

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.taps.layers import BatchNorm


def unsynced(model: nn.Module) -> dict[str, BatchNorm]:
    """As far as their classes tell. One with a forward of its own may still run collectives."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm | SyncBatchNorm)
    }


def claims_to_sync(layer: BatchNorm) -> bool:
    """Such a layer is believed only where it cannot be watched, and the repair leaves it alone."""
    return type(layer).forward is not BatchNorm.forward and any("Sync" in cls.__name__ for cls in type(layer).__mro__)


def with_own_forward(model: nn.Module) -> dict[str, nn.Module]:
    stock = (BatchNorm.forward, nn.SyncBatchNorm.forward)
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and _written_class(layer).forward not in (*stock, SyncBatchNorm.forward)
    }


def _written_class(layer: nn.Module) -> type[nn.Module]:
    return (layer.converted_from if isinstance(layer, SyncBatchNorm) else None) or type(layer)
