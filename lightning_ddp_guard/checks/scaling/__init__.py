"""Rates, schedules and accumulation against the global batch."""

from lightning_ddp_guard.checks.scaling.efficiency import GradientNoise
from lightning_ddp_guard.checks.scaling.lengths import RunLengths, WorldSize
from lightning_ddp_guard.checks.scaling.rates import ScaledRate

CHECKS = (WorldSize, ScaledRate, RunLengths, GradientNoise)
