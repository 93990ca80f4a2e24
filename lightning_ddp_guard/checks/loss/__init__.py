"""What the loss is made of on each rank."""

from lightning_ddp_guard.checks.loss.backwards import ConnectedLoss, EvenBackwards
from lightning_ddp_guard.checks.loss.finite import FiniteLoss
from lightning_ddp_guard.checks.loss.gathers import GatheredGradient
from lightning_ddp_guard.checks.loss.weights import EvenLossWeight

CHECKS = (ConnectedLoss, GatheredGradient, EvenLossWeight, EvenBackwards, FiniteLoss)
