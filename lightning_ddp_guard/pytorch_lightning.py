"""The strategy for Trainers from `pytorch_lightning`. The callbacks serve both namespaces as they are."""

import pytorch_lightning
from pytorch_lightning.strategies import DDPStrategy

from lightning_ddp_guard.strategy import _Guarded, register

__all__ = ["DDPGuardStrategy"]


class DDPGuardStrategy(_Guarded, DDPStrategy):  # type: ignore[misc]  # the mixin is typed for the other namespace
    """`DDPStrategy` with every check on, for `pytorch_lightning`."""


register(DDPGuardStrategy, pytorch_lightning)
