"""Finds the trained tensors that DDP's reducer does not hold, and has their gradients averaged."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_ddp_guard.checks.divergence import averaging
from lightning_ddp_guard.checks.divergence.rules import DivergedWeights, UnsyncedGradients
from lightning_ddp_guard.checks.divergence.tensors import Inventory, held_by
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.events import BackwardEnds, BatchStarts, ModelWrapped
from lightning_ddp_guard.core.judge import Declined, Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Memo, Message, Record
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.engine.repair import Repair

_NOT_EVERYWHERE = "the ranks do not all train the same tensors outside DDP's reducer"


class OutsideTensors(Record):
    shapes: Mapping[str, Sequence[int]]


class AverageThem(Message):
    pass


@judges(OutsideTensors)
def judge_outside_tensors(records: Sequence[OutsideTensors], settings: Settings) -> Outcomes:
    if not ranks.agree(list(record.shapes.items()) for record in records):
        yield Declined(UnsyncedGradients, _NOT_EVERYWHERE)
    else:
        yield AverageThem()


class GradientRepair(Repair):
    rules = (UnsyncedGradients,)
    needs_replicas = True

    def obstacle(self) -> str:
        reason = self.job.topology.why_no_replicas
        return reason and f"{reason}, and it would average over all ranks"

    def apply(self) -> None:
        self._inventory = Inventory(self.job, self.taps)
        self._decided: dict[int, Tensor] = {}
        self._averaged: dict[int, Tensor] = {}  # by all ranks' agreement
        self._of_the_loop: set[int] = set()  # the tensors of the job's own optimizers
        self._looked_at = 0  # the latest batch in whose backward pass new tensors were looked for
        self._agreed = False
        self.listen(ModelWrapped, self._model_wrapped)

    def _model_wrapped(self, _: ModelWrapped) -> None:
        if self.job.uses_local_sgd:
            self.decline(UnsyncedGradients, "ranks differ by design under local SGD")
            return
        self.listen(BatchStarts, lambda _: self._adopt_from_the_loop())  # new tensors are aligned before their forward
        self.listen(BackwardEnds, self._backward_ends, self.collective_taps)
        self.collective_taps.hook(register_optimizer_step_pre_hook, self._before_any_step)

    def _adopt_from_the_loop(self) -> None:
        self._of_the_loop = {id(tensor) for optimizer in self.job.optimizers for tensor in held_by(optimizer)}
        for optimizer in self.job.optimizers:
            self._adopt(optimizer, Wait.AS_THE_JOB_WOULD)

    def _backward_ends(self, backward: BackwardEnds) -> None:
        if backward.synced:
            if self._looked_at != self.progress.count:
                self._looked_at = self.progress.count
                self.taps.contain(self._adopt_from_the_loop)()
            self._average([tensor for key, tensor in self._averaged.items() if key in self._of_the_loop])

    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        # By tensor, because a sharded optimizer steps an inner one that the job does not list.
        held = held_by(optimizer)
        if self._of_the_loop.isdisjoint(map(id, held)):
            self.taps.contain(self._adopt)(optimizer, Wait.WHILE_THEY_WORK)
            self._average([tensor for tensor in held if id(tensor) in self._averaged])

    def _adopt(self, optimizer: Optimizer, wait: Wait) -> None:
        outside = (t for t in held_by(optimizer) if t.requires_grad and self._inventory.origin(t) != "reducer")
        if not (new := {id(tensor): tensor for tensor in outside if id(tensor) not in self._decided}):
            return
        self._inventory.forget_names()
        named = {name: tensor for name, tensor in self._inventory.stepped_by(optimizer).items() if id(tensor) in new}
        # A tensor with no name may be made anew each step, and must not be kept.
        self._decided |= {key: t for key, t in new.items() if key in self._of_the_loop} | {
            id(t): t for t in named.values()
        }
        if wanted := {name: tensor for name, tensor in named.items() if self._is_wanted(name)}:
            self._agree_on(wanted, wait)

    def _is_wanted(self, name: str) -> bool:
        """A tensor whose divergence is ignored by name is meant to differ."""
        ignores = self.settings.options.ignores
        local = ignores(DivergedWeights.id, name) and not ignores(DivergedWeights.id)
        return self.settings.repairs(UnsyncedGradients, name) and not local

    def _agree_on(self, named: Mapping[str, Tensor], wait: Wait) -> None:
        """A collective is safe only if every rank trains these."""
        self._agreed = False
        if not self.meet("outside-tensors", OutsideTensors({n: list(t.shape) for n, t in named.items()}), wait=wait):
            self.decline(UnsyncedGradients, _NOT_EVERYWHERE)
        elif self._agreed and self.vote(0, list) is not None:
            self._averaged |= {id(tensor): tensor for tensor in named.values()}
            averaging.take_rank_zeros(named.values())
            message = (
                f"The gradients of {plural(len(named), 'tensor')} outside DDP's reducer are now averaged over"
                f" the ranks, starting from rank 0's values: {first_few(list(named))}."
            )
            fix = "make them parameters that require gradients when fit starts"
            self.announce(UnsyncedGradients.repair(next(iter(named)), message, fix=fix))

    def hear(self, message: Message | Memo) -> None:
        self._agreed = isinstance(message, AverageThem)

    def _average(self, tensors: Sequence[Tensor]) -> None:
        if tensors and (layouts := self.vote(len(tensors), lambda: averaging.layouts(tensors))) is not None:
            averaging.average_gradients(tensors, layouts)
