"""Queues, memory banks and other state that gradients do not carry."""

from lightning_ddp_guard.checks.queues.observe import SharedState

CHECKS = (SharedState,)
