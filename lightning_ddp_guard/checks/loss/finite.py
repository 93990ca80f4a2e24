"""Keeps each loss on its device, and reads them all at the next audit."""

from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard.checks.loss import rules
from lightning_ddp_guard.checks.loss.rules import NonFiniteLoss
from lightning_ddp_guard.compat import loops
from lightning_ddp_guard.core.finding import Severity
from lightning_ddp_guard.runtime.check import SETUP, Ask, Check, Judgement, Passed

FOLD_AFTER = 256
PERSISTENT = 8  # bad losses in a row, under a scaler
_NEVER = torch.iinfo(torch.int64).max
_BATCH_BITS = 26


class FiniteLoss(Check):
    rules = (NonFiniteLoss,)
    no_evidence = "no backward pass was audited"

    def attach(self) -> None:
        self._automatic = self.run.module.automatic_optimization
        self._losses: list[Tensor] = []
        self._places: list[int] = []  # step and batch, in one number that orders them
        self._folded: Tensor | None = None  # the first bad place, and the numbers of bad and of all losses
        self._origin: tuple[list[Any], int] | None = None  # on rank 0

    def before_backward(self, loss: Tensor) -> None:
        # Under automatic optimization the tensor is Lightning's own, and keeping it costs no kernel.
        self._losses.append(loss.detach() if self._automatic else loss.detach().sum())
        self._places.append(self.run.trainer.global_step << _BATCH_BITS | self.run.position.batch % (1 << _BATCH_BITS))
        if len(self._losses) == FOLD_AFTER:
            self._fold()

    def _fold(self) -> None:
        bad = ~torch.stack([loss.to(self._losses[0].device).reshape(()) for loss in self._losses]).isfinite()
        places = torch.tensor(self._places).to(bad.device, non_blocking=True)
        folded = torch.stack([places.masked_fill(~bad, _NEVER).min(), bad.sum(), (bad | ~bad).sum()])
        if self._folded is not None:
            folded = torch.cat([torch.minimum(folded[:1], self._folded[:1]), folded[1:] + self._folded[1:]])
        self._losses, self._places, self._folded = [], [], folded

    def observe(self, point: str) -> dict[str, Any] | None:
        if self._losses:
            self._fold()
        if point == SETUP or self._folded is None:
            return None
        (first, bad, total), self._folded = self._folded.tolist(), None
        return {
            "first": divmod(first, 1 << _BATCH_BITS) if bad else None,
            "persistent": bad == total >= PERSISTENT,
        }

    def answer(self, question: None) -> bool:
        """Whether the weights are spoilt. Frozen ones may be infinite on purpose, as masks are."""
        trained = [p.detach() for p in self.run.module.parameters() if p.requires_grad and not p.is_sparse]
        return not all(bool(parameter.isfinite().all()) for parameter in trained)

    def judge(self, point: str, records: list[dict[str, Any]]) -> Judgement:
        firsts = [record["first"] for record in records]
        if not any(firsts):
            yield Passed(NonFiniteLoss)
            return
        severity: Severity = "warning"
        if any((yield Ask(None))):
            severity = "error"
        elif loops.loss_scaler(self.run.trainer) and not any(record["persistent"] for record in records):
            severity = "info"
        self._origin = self._origin or (firsts, self.run.trainer.current_epoch)
        yield rules.non_finite_loss(severity, *self._origin)
        if severity == "info":
            self._origin = None
