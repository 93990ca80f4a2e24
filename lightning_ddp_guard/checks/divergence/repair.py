"""Averages the gradients that DDP's reducer does not hold."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_ddp_guard.checks.divergence import tensors
from lightning_ddp_guard.checks.divergence.rules import UnsyncedGradients
from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.runtime.check import Check, Judgement, Tell

BUCKET_BYTES = 32 << 20


class GradientRepair(Check):
    rules = (UnsyncedGradients,)
    is_repair = True
    needs_replicas = True

    def attach(self) -> None:
        self._inventory = tensors.Inventory(self.run.trainer)
        self._decided: dict[int, tuple[Tensor, bool]] = {}  # whether the ranks agreed to average it
        self._agreed = False

    def model_wrapped(self) -> None:
        self._local_sgd = ddp.uses_local_sgd(self.run.trainer)
        hook = torch.compiler.disable(self.run.shielded(self, self._before_any_step))
        self.run.patches.defer(register_optimizer_step_pre_hook(hook).remove)

    def batch_starts(self, batch: Any) -> None:
        self._outside(self.run.trainer.optimizers)  # new tensors are aligned before their first forward

    def after_backward(self) -> None:
        if ddp.backward_syncs(self.run.trainer):
            _average(self._outside(self.run.trainer.optimizers))

    def _before_any_step(self, optimizer: Any, *_: Any) -> None:
        # By tensor, because a sharded optimizer steps an inner one that the Trainer does not list.
        trainers = {id(tensor) for _, tensor in tensors.optimized(self.run.trainer.optimizers)}
        if not any(id(tensor) in trainers for _, tensor in tensors.optimized([optimizer])):
            _average(self._outside([optimizer]))

    def _outside(self, optimizers: list[Any]) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for optimizer in [] if self._local_sgd else optimizers:
            held = (tensor for group in optimizer.param_groups for tensor in group["params"])
            outside = [t for t in held if t.requires_grad and self._inventory.origin(t) != "reducer"]
            if new := [tensor for tensor in outside if id(tensor) not in self._decided]:
                self._adopt(optimizer, new)
            found |= {id(t): t for t in outside if self._decided.get(id(t), (t, False))[1]}
        return list(found.values())

    def _adopt(self, optimizer: Any, new: list[Tensor]) -> None:
        fresh = set(map(id, new))
        named = {name: t for name, t in self._inventory.stepped_by(optimizer).items() if id(t) in fresh}
        if optimizer in self.run.trainer.optimizers:
            self._decided |= {id(tensor): (tensor, False) for tensor in new}
        if not named:
            return
        # A collective is safe only if every rank trains these.
        self._agreed = False
        self.run.meet(self, "outside-tensors", [[name, list(t.shape)] for name, t in named.items()])
        self._decided |= {id(tensor): (tensor, self._agreed) for tensor in named.values()}
        for tensor in named.values() if self._agreed else ():
            dist.broadcast(shared := tensor.detach().contiguous(), src=0)
            tensor.data.copy_(shared)

    def judge(self, point: str, records: list[Any]) -> Judgement:
        if ranks.agree(records):
            names = [name for name, _ in records[0]]
            yield Tell(True)
            yield UnsyncedGradients.repair(
                names[0],
                f"The gradients of {plural(len(names), 'tensor')} outside DDP's reducer are now averaged over"
                f" the ranks, starting from rank 0's values: {first_few(names)}.",
                fix="make them parameters that require gradients when fit starts",
            )

    def hear(self, message: bool) -> None:
        self._agreed = message


@torch.no_grad()
def _average(parameters: list[Tensor]) -> None:
    if not parameters:
        return
    # A rank that did not use a tensor gives zeros, in the layout that the others use.
    layouts = [0 if p.grad is None else 1 + (p.grad.sparse_dim() if p.grad.is_sparse else 0) for p in parameters]
    agreed = torch.tensor(layouts, device=parameters[0].device)
    dist.all_reduce(agreed, dist.ReduceOp.MAX)
    bucket: list[tuple[Tensor, int]] = []
    size = 0
    for parameter, layout in zip(parameters, agreed.tolist()):
        if bucket and (size > BUCKET_BYTES or parameter.dtype != bucket[0][0].dtype):
            _average_bucket(bucket)
            bucket, size = [], 0
        if layout:
            bucket.append((parameter, layout - 1))
            size += parameter.nbytes
    if bucket:
        _average_bucket(bucket)


def _average_bucket(bucket: list[tuple[Tensor, int]]) -> None:
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p, _ in bucket])
    dist.all_reduce(flat.div_(dist.get_world_size()))
    for (parameter, sparse_dim), part in zip(bucket, flat.split([p.numel() for p, _ in bucket])):
        mean = torch.empty_like(parameter).copy_(part.view(parameter.shape))
        parameter.grad = mean.to_sparse(sparse_dim) if sparse_dim else mean
