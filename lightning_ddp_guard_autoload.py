"""Lightning's `callbacks_factory` entry point, behind `DDP_GUARD=1`.

Every Trainer in the environment loads this module, so it stands outside the package and imports
nothing until the variable asks for the guard.
"""

import os


def callbacks() -> list[object]:
    if os.environ.get("DDP_GUARD", "").strip().lower() in ("", "0", "false", "no", "off"):
        return []
    from lightning_ddp_guard import DDPGuard
    from lightning_ddp_guard.core.options import switched_off

    return [] if switched_off() else [DDPGuard()]
