"""Takes digests of this rank's weights, gradients and optimizers, and gives details when asked."""

from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_ddp_guard.checks.divergence import optimizers
from lightning_ddp_guard.checks.divergence.by_hand import AveragingByHand
from lightning_ddp_guard.checks.divergence.judges import replicas as judged
from lightning_ddp_guard.checks.divergence.judges.replicas import EarlierAudits, Replica
from lightning_ddp_guard.checks.divergence.rules import DivergedOptimizer, DivergedWeights, UnsyncedGradients
from lightning_ddp_guard.checks.divergence.steps import Steps
from lightning_ddp_guard.checks.divergence.tensors import Inventory
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import ModelWrapped, Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message, Record
from lightning_ddp_guard.core.status import LEFT
from lightning_ddp_guard.engine.observer import ALL_STAGES, Context, Observer
from lightning_ddp_guard.taps import fingerprint, source
from lightning_ddp_guard.taps.memory import local_shard

_last_weights: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # of each model that was trained


class Replicas(Observer):
    rules = (DivergedWeights, UnsyncedGradients, DivergedOptimizer)
    no_evidence = "no optimizer step was audited"
    stages = ALL_STAGES
    needs_replicas = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._inventory = Inventory(self.job, self.taps)
        self._steps = Steps(self, self._inventory)
        self._by_hand = AveragingByHand(self)
        self._past = EarlierAudits()
        self.listen(ModelWrapped, self._model_wrapped)

    def _model_wrapped(self, _: ModelWrapped) -> None:
        if self.job.uses_local_sgd:
            raise Unavailable("ranks differ by design under local SGD")

    def _compared(self) -> dict[str, Tensor]:
        named, options = self._inventory.named(), self.settings.options
        if not options.ignore or options.ignores(DivergedWeights.id):
            return named
        return {name: tensor for name, tensor in named.items() if self.settings.considers(DivergedWeights, name)}

    def _is_due(self, point: Point) -> bool:
        if point is Point.SETUP:  # a new model's weights may differ until DDP copies rank 0's
            return self.job.trainer is not None and self.job.model in _last_weights
        if self.progress.training.end == LEFT and not self._by_hand.is_awaited:
            return False  # what a script does to its weights once it has trained, on one rank perhaps, is no fault
        if self._by_hand.may_still_come(point):
            return False
        return (
            self.job.stage == "fit" and self.progress.count > 0 and point not in (Point.DATA_READY, Point.FIRST_BATCH)
        )

    def observe(self, point: Point) -> Iterator[Replica]:
        if not self._is_due(point):
            return
        job, named = self.job, self._compared()
        self._weights = dict(zip(named, fingerprint.digests(list(named.values()))))
        self._settings = {} if point is Point.SETUP else optimizers.settings(job, self._inventory.ignored())
        weights = fingerprint.combine(self._weights.values())
        self._latest = Replica(
            weights,
            fingerprint.combine(self._settings.values()),
            job.step,
            stepped=self._steps.close(),
            before_stage=point is Point.SETUP,
            rewritten=weights != _last_weights.get(job.model),
            past=self._past,
        )
        _last_weights[job.model] = weights
        yield self._latest

    def hear(self, message: Message | Memo) -> Iterator[Record]:
        if isinstance(message, EarlierAudits):
            self._past = message
            return
        replica = replace(self._latest, past=self._past)
        if isinstance(message, judged.ListTables):
            asked = self.rank in message.ranks
            yield judged.Tables(replica, self._weights, self._settings) if asked else judged.Tables(replica)
        elif isinstance(message, judged.ListCauses):
            named = self._compared() if self.rank in message.ranks else {}
            causes = {name: self._cause(name, named[name]) for name in message.names if name in named}
            yield judged.Causes(replica, message.count, causes, self._steps.routes(causes) if causes else None)
        elif isinstance(message, judged.ShowValues):
            yield self._values(judged.Values(replica, message))

    def locate(self, finding: Finding) -> Line | None:
        model, name = self.job.model, finding.subject
        if finding.rule == DivergedOptimizer.id:
            return self.job.line_of("optimizers")
        if finding.rule == DivergedWeights.id:
            return source.later_write(model, name) or source.creation(model, name)
        return source.creation(model, name) or self.job.line_of("wrap")

    def _cause(self, name: str, tensor: Tensor) -> judged.Cause:
        state, local = optimizers.state_of(self.job, tensor), local_shard(tensor)
        dense = local.layout is torch.strided and type(local) in (Tensor, nn.Parameter) and not local.is_quantized
        return judged.Cause(
            self._weights[name],
            self._steps.gradients(name),
            self._inventory.origin(tensor),
            trained=tensor.requires_grad and self.progress.count > 0,
            state=fingerprint.combine(fingerprint.digests(state)) if state else None,
            size=local.numel() if dense else 0,
        )

    def _values(self, empty: judged.Values) -> judged.Values:
        asked = empty.asked
        if self.rank not in asked.ranks or not asked.size:
            return empty
        tensor = local_shard(self._compared()[asked.names[0]]).detach()
        if asked.stop - asked.start > judged.MAX_VALUES:
            size, blocks = fingerprint.block_digests(tensor, asked.start, asked.stop, blocks=256)
            return replace(empty, block_size=size, blocks=blocks)
        values = tensor.reshape(-1)[asked.start : asked.stop].cpu()
        return replace(
            empty, values=(torch.view_as_real(values) if values.is_complex() else values).flatten().double().tolist()
        )
