"""Uneven data, deadlocks, and ranks that stall or die."""

from lightning_ddp_guard.checks.hangs.repair import EvenEpochs
from lightning_ddp_guard.checks.hangs.stalls import NoHang
from lightning_ddp_guard.checks.hangs.uneven import EvenBatches

CHECKS = (EvenEpochs, EvenBatches, NoHang)
