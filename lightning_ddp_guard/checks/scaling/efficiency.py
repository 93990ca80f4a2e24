"""Measures each rank's own gradient norm, and the norm of the average, on audited steps."""

import math
from collections import deque
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddp_guard.blocks.batchnorm import SyncBatchNorm
from lightning_ddp_guard.checks.scaling import noise, rules
from lightning_ddp_guard.checks.scaling.reference import is_adaptive
from lightning_ddp_guard.checks.scaling.rules import ScalingEfficiency
from lightning_ddp_guard.compat import ddp, loops
from lightning_ddp_guard.compat.patches import Patches, Unavailable
from lightning_ddp_guard.compat.process_group import Collective, tap_collectives
from lightning_ddp_guard.runtime.check import BATCH, Check, Judgement, Skipped

KEPT_STEPS = 32


class GradientNoise(Check):
    rules = (ScalingEfficiency,)
    no_evidence = "too few samples: no step was measured"
    needs_replicas = True
    sparse: tuple[str, ...] = ("after_backward",)

    def attach(self) -> None:
        ignored = ddp.ignored_names(self.run.module)
        self._reduced = [p for n, p in self.run.module.named_parameters() if p.requires_grad and n not in ignored]
        self._local: list[Tensor] = []
        self._measured: tuple[Tensor, Tensor, Any] | None = None
        self._hooks = Patches()
        self._synced = 0  # backward passes since the last optimizer step
        self._stepped_at = self._window = 0
        if self.run.module.automatic_optimization:  # then each step has one synced pass
            self.sparse += ("before_backward", "before_step")
        self._norms: deque[tuple[float, float]] = deque(maxlen=KEPT_STEPS)  # on rank 0

    def model_wrapped(self) -> None:
        trainer = self.run.trainer
        if len(trainer.optimizers) != 1:
            raise Unavailable("it needs exactly one optimizer")
        if ddp.uses_local_sgd(trainer) or ddp.has_comm_hook(trainer):
            raise Unavailable("gradients are not plainly averaged")
        if any(isinstance(m, nn.SyncBatchNorm | SyncBatchNorm) for m in self.run.module.modules()):
            raise Unavailable("synchronised BatchNorm couples the ranks' gradients")

    def watch(self, patches: Patches) -> None:
        patches.defer(self._hooks.undo)
        tap_collectives(patches, self.run.shielded(self, self._note_collective))

    def _note_collective(self, call: Collective) -> None:
        if self.run.position.place == "backward" and call.given.numel() > 1:
            raise Unavailable("a collective in the backward pass couples the ranks' gradients")

    def before_backward(self, loss: Tensor) -> None:
        run = self.run
        if not ddp.backward_syncs(run.trainer):
            return
        self._synced += 1
        # A second synced pass adds to gradients that are averaged already; an epoch's last batch may be short.
        if run.watching and self._synced == 1 and not (run.trainer.is_last_batch and run.position.batch > 0):
            self._local, self._measured = [], None
            for parameter in self._reduced:
                if parameter.requires_grad:  # this hook runs after accumulation and before DDP's
                    self._hooks.defer(parameter.register_post_accumulate_grad_hook(self._note_local).remove)

    def _note_local(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._local.append(_norm(parameter.grad))

    def after_backward(self) -> None:
        if self._local:
            self._hooks.undo()
            averaged = [_norm(p.grad) for p in self._reduced if p.grad is not None]
            scaler = loops.loss_scaler(self.run.trainer)
            scale = scaler.get_scale() if scaler is not None else 1.0
            self._measured, self._local = (_sum_of_squares(self._local), _sum_of_squares(averaged), scale), []

    def before_step(self, optimizer: Any) -> None:
        if self._synced > 1:
            self._measured = None
        self._synced, self._window = 0, self.run.count - self._stepped_at
        self._stepped_at = self.run.count

    def observe(self, point: str) -> list[float] | None:
        if point != BATCH or self._measured is None or self._synced:
            return None
        (local, averaged, scale), self._measured = self._measured, None
        return [float(local) / scale**2, float(averaged) / scale**2]

    def judge(self, point: str, records: list[list[float]]) -> Judgement:
        run = self.run
        local, averaged = sum(record[0] for record in records) / len(records), records[0][1]
        if math.isfinite(local) and 0 < averaged < math.inf:  # a step that mixed precision skips is not
            self._norms.append((local, averaged))
        if (found := noise.estimate(self._norms, run.world_size)) is None:
            yield Skipped(ScalingEfficiency, rules.too_few_samples(len(self._norms)))
            return
        window = run.trainer.accumulate_grad_batches if run.module.automatic_optimization else max(self._window, 1)
        batch = (sum(run.batch_sizes) or 1) * window
        scale = found.noise_in_batches(run.world_size)[1] * batch
        run.note("scaling", asdict(found) | {"noise_scale": scale if math.isfinite(scale) else None})
        yield rules.scaling_efficiency(found, run.world_size, batch, is_adaptive(run.trainer.optimizers[0]))


def _norm(gradient: Tensor) -> Tensor:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))


def _sum_of_squares(norms: list[Tensor]) -> Tensor:
    return torch.stack([norm.to(norms[0].device) for norm in norms]).square().sum()
