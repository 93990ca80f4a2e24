"""Do N ranks compute what one process would? Record a few steps on the ranks, replay them, compare."""

from lightning_ddp_guard.parity import rules  # noqa: F401  (registers them)
from lightning_ddp_guard.parity.assertion import assert_parity

__all__ = ["assert_parity"]
