"""Looks, at audited steps, for an optimizer that steps tensors without gradients while the model's own stand still."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from lightning_ddp_guard.checks.divergence.judges.untrained import StaleTensors
from lightning_ddp_guard.checks.divergence.rules import UntrainedParameters
from lightning_ddp_guard.checks.divergence.tensors import held_by
from lightning_ddp_guard.core.events import OptimizerSteps, Point, WatchedBatchStarts
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import census, fingerprint, meshes

MAX_COMPARED = 64  # tensors that are read before and after a step


class _Suspicion(NamedTuple):
    stale: Sequence[tuple[Tensor, int]]  # in the optimizer alone, with their versions
    idle: dict[str, Tensor]  # in the model alone
    digests: list[int]  # of the first of those


class OptimizedTensors(Observer):
    """Either half alone is common: a probe trains a part of the model, and copies in full precision are stepped."""

    rules = (UntrainedParameters,)
    no_evidence = "no optimizer step was audited"
    among = "model"
    needs_replicas = reads_weights = True
    concerns = "optimizers"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stepped = False
        self._suspicion: _Suspicion | None = None
        self._owned: set[int] = set()  # found in some other module
        self.listen(WatchedBatchStarts, lambda _: self.listen(OptimizerSteps, self._before_step, self.batch_taps))

    def _before_step(self, step: OptimizerSteps) -> None:
        self._stepped = True
        unused = [t for t in held_by(step.optimizer) if t.grad is None and t.requires_grad]
        if not unused or self._suspicion:
            return
        own = meshes.named_parameters(self.job.model)
        in_model, held = set(map(id, own.values())), {id(t) for each in self.job.optimizers for t in held_by(each)}
        stale = [t for t in unused if isinstance(t, nn.Parameter) and id(t) not in in_model]
        idle = {name: t for name, t in own.items() if id(t) not in held and t.grad is not None}
        if stale and (idle := self._successors(stale, idle)):
            digests = fingerprint.digests(list(idle.values())[:MAX_COMPARED])
            self._suspicion = _Suspicion([(tensor, tensor._version) for tensor in stale], idle, digests)

    def _successors(self, stale: Sequence[Tensor], idle: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of the same shapes; or any, as for a new head, where no module is left that has the stale ones."""
        shapes, ids = {tensor.shape for tensor in stale}, set(map(id, stale))
        if (alike := {name: tensor for name, tensor in idle.items() if tensor.shape in shapes}) or not idle:
            return alike
        if not ids <= self._owned:
            modules = census.search(nn.Module)
            self._owned |= ids & {id(p) for module in modules for p in vars(module).get("_parameters", {}).values()}
        return {} if ids <= self._owned else idle

    def observe(self, point: Point) -> Iterator[StaleTensors]:
        if point is not Point.BATCH or not self._stepped:
            return
        suspicion, self._suspicion, self._stepped = self._suspicion, None, False
        stale = [t for t, version in suspicion.stale if t.grad is None and t._version == version] if suspicion else []
        if not suspicion or not stale:
            yield StaleTensors()
            return
        now = fingerprint.digests(list(suspicion.idle.values())[:MAX_COMPARED])
        moved = {name for name, before, after in zip(suspicion.idle, suspicion.digests, now) if before != after}
        names = [name for name in suspicion.idle if self.settings.considers(UntrainedParameters, name) and not moved]
        sharded = any(map(meshes.is_distributed, suspicion.idle.values()))
        yield StaleTensors(len(stale), names[:3], len(names), sharded)
