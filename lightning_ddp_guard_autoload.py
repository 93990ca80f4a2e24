"""The `callbacks_factory` entry points of Lightning's Trainer and of Fabric, behind `DDP_GUARD=1`.

Every Trainer and Fabric in the environment loads this module, so it stands outside the package and imports
nothing until the guard is asked for.
"""

import os
import sys


def _is_asked_for() -> bool:
    return os.environ.get("DDP_GUARD", "").strip().lower() not in ("", "0", "false", "no", "off")


def callbacks() -> list[object]:
    """Also after `watch()`, and under `ddp-guard run`."""
    if "DDP_GUARD_RUN_MARKER" in os.environ:
        from lightning_ddp_guard import watch

        watch()
    if not (_is_asked_for() or getattr(sys.modules.get("lightning_ddp_guard.watching"), "request", None)):
        return []
    from lightning_ddp_guard import DDPGuard
    from lightning_ddp_guard.core.options import switched_off

    return [] if switched_off() else [DDPGuard()]


def fabric_callbacks() -> list[object]:
    """Fabric calls no hooks of its own, so the guard needs no callback there."""
    if _is_asked_for():
        from lightning_ddp_guard import watch

        watch()
    return []
