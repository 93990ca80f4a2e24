"""Takes digests of this rank's weights, gradients and optimizers, each for the ranks that hold the same shard."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_ddp_guard.checks.divergence import optimizers
from lightning_ddp_guard.checks.divergence.by_hand import AveragingByHand
from lightning_ddp_guard.checks.divergence.comparison import Comparison
from lightning_ddp_guard.checks.divergence.judges.replicas import Replica
from lightning_ddp_guard.checks.divergence.rules import DivergedOptimizer, DivergedWeights, UnsyncedGradients
from lightning_ddp_guard.checks.divergence.steps import Steps
from lightning_ddp_guard.checks.divergence.tensors import Inventory
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import ModelWrapped, Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message, Record
from lightning_ddp_guard.core.status import LEFT
from lightning_ddp_guard.core.topology import Team, key_of
from lightning_ddp_guard.engine.observer import ALL_STAGES, Context, Observer
from lightning_ddp_guard.taps import fingerprint, meshes, source

_last_weights: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # of each model that was trained


class Replicas(Observer):
    rules = (DivergedWeights, UnsyncedGradients, DivergedOptimizer)
    no_evidence = "no optimizer step was audited"
    stages = ALL_STAGES
    among = "model"
    needs_replicas = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._topology, self._replicas_of = self.job.topology, meshes.ReplicaFinder(self.job.topology)
        self._inventory = Inventory(self.job, self.taps)
        self._steps = Steps(self, self._inventory, self._has_replicas)
        self._by_hand = AveragingByHand(self)
        self._comparisons: dict[str, Comparison] = {}
        self.listen(ModelWrapped, self._model_wrapped)

    def _model_wrapped(self, _: ModelWrapped) -> None:
        if self.job.uses_local_sgd:
            raise Unavailable("ranks differ by design under local SGD")

    def _has_replicas(self, tensor: Tensor) -> bool:
        return not self._topology.why_no_weights and len(self._replicas_of(tensor)) > 1

    def _compared(self) -> dict[Team, dict[str, Tensor]]:
        """The model's own team comes first, and has its optimizers' settings to compare if nothing else."""
        options, found = self.settings.options, {self.team: dict[str, Tensor]()}
        everything = not options.ignore or options.ignores(DivergedWeights.id)
        for name, tensor in self._inventory.in_use(self._steps.trained).items():
            if self._has_replicas(tensor) and (everything or self.settings.considers(DivergedWeights, name)):
                found.setdefault(self._replicas_of(tensor), {})[name] = tensor
        return found

    def _is_due(self, point: Point) -> bool:
        topology = self._topology
        if point is Point.SETUP:  # a new model's weights may differ until DDP copies rank 0's
            return self.job.trainer is not None and self.job.model in _last_weights and not topology.is_sharded
        if point is Point.FIRST_BATCH:  # on a mesh nothing copies them
            return topology.is_sharded and not topology.is_unsynced
        if topology.batch_lines and not self.job.has_trainer and self.progress.count == 1:
            return False  # that step's input was not seen, and peers that got different ones would be the cause
        if self.progress.training.end == LEFT and not self._by_hand.is_awaited:
            return False  # what a script does to its weights once it has trained, on one rank perhaps, is no fault
        if self._by_hand.may_still_come(point):
            return False
        return self.job.stage == "fit" and self.progress.count > 0 and point is not Point.DATA_READY

    def observe_by_team(self, point: Point) -> Iterator[tuple[Team, Record]]:
        if not self._is_due(point):
            return
        job, stepped = self.job, self._steps.close()
        settings = {} if point is Point.SETUP else optimizers.settings(job, self._inventory.ignored())
        for team, tensors in self._compared().items():
            if key_of(team) not in self._comparisons:
                self._comparisons[key_of(team)] = Comparison(job, team, self._inventory, self._steps)
            comparison = self._comparisons[key_of(team)]
            weights = comparison.read(tensors, settings)
            replica = Replica(
                weights,
                fingerprint.combine(settings.values()),
                job.step,
                stepped=stepped,
                before_stage=point is Point.SETUP,
                at_start=point is Point.FIRST_BATCH,
                rewritten=weights != _last_weights.get(job.model),
                may_round=comparison.has_peers and point is not Point.FIRST_BATCH and self._kernels_may_vary(),
                why_no_weights="" if tensors else self._topology.why_no_weights or "no two ranks hold the same shard",
            )
            _last_weights[job.model] = weights
            yield team, comparison.opening(replica)

    def _kernels_may_vary(self) -> bool:
        return self.job.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()

    def hear_in(self, team: str, message: Message | Memo) -> Iterator[Record] | None:
        if (comparison := self._comparisons.get(team)) is None:
            return None
        return comparison.answer(message, lambda: self._compared()[comparison.team])

    def locate(self, finding: Finding) -> Line | None:
        model, name = self.job.model, finding.subject
        if finding.rule == DivergedOptimizer.id:
            return self.job.line_of("optimizers")
        if finding.rule == DivergedWeights.id:
            return source.later_write(model, name) or source.creation(model, name)
        return source.creation(model, name) or self.job.line_of("wrap")
