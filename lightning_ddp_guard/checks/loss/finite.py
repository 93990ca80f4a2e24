"""Keeps each loss on its device, and reads them all at the next audit."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_ddp_guard.checks.loss.judges import Losses, Moment
from lightning_ddp_guard.checks.loss.rules import NonFiniteLoss
from lightning_ddp_guard.core.events import BackwardStarts, Point
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps.memory import local_shard

JOIN_AFTER = 256
MAX_UNREAD = 1 << 16
PERSISTENT = 8  # bad losses in a row, under a scaler


class LossValues(Observer):
    rules = (NonFiniteLoss,)
    no_evidence = "no backward pass was audited"
    concerns = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._automatic = self.job.automatic_optimization
        self._losses: list[Tensor] = []
        self._joined: list[Tensor] = []  # each scalar would hold a whole block of the device's allocator
        self._moments: list[tuple[int, int, int]] = []
        self._began: Moment | None = None
        self.listen(BackwardStarts, self._backward_starts)

    def _backward_starts(self, event: BackwardStarts) -> None:
        if len(self._moments) < MAX_UNREAD:
            loss = (event.loss if type(event.loss) is Tensor else local_shard(event.loss)).detach()
            # Under automatic optimization the tensor is the loop's own, and keeping it costs no kernel.
            self._losses.append(loss if self._automatic else loss.sum())
            self._moments.append((self.job.step, self.progress.training.epoch, self.progress.batch))
        if len(self._losses) >= JOIN_AFTER:
            self._join()

    def _join(self) -> None:
        device = self._losses[0].device
        self._joined.append(torch.cat([loss.to(device).view(-1) for loss in self._losses]))
        self._losses = []

    def observe(self, point: Point) -> Iterator[Losses]:
        if self._losses:
            self._join()
        if not self._joined:
            return
        finite = torch.cat([losses.cpu() for losses in self._joined]).isfinite().tolist()
        if all(finite):
            record = Losses(False, self._began)
        else:
            skipped = self.job.scaler is not None and (any(finite) or len(finite) < PERSISTENT)
            began = self._began or Moment(*self._moments[finite.index(False)])
            record = Losses(True, began, self._weights_are_spoilt(), skipped)
            self._began = None if skipped else began
        self._joined, self._moments = [], []
        yield record

    def _weights_are_spoilt(self) -> bool:
        """Frozen ones may be infinite on purpose, as masks are."""
        trained = (local_shard(p).detach() for p in self.job.model.parameters() if p.requires_grad and not p.is_sparse)
        real = (torch.view_as_real(p) if p.is_complex() else p for p in trained if p.numel())
        return not all(bool(torch.stack(p.aminmax()).isfinite().all()) for p in real)
