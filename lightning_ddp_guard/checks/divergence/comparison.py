"""This rank's side of the comparison among one team of replicas: digests first, and details when it is asked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_ddp_guard.checks.divergence import optimizers
from lightning_ddp_guard.checks.divergence.judges import replicas as judged
from lightning_ddp_guard.checks.divergence.judges.replicas import EarlierAudits, Replica
from lightning_ddp_guard.checks.divergence.steps import Steps
from lightning_ddp_guard.checks.divergence.tensors import Inventory
from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.record import Memo, Message, Record
from lightning_ddp_guard.core.topology import Team
from lightning_ddp_guard.taps import fingerprint
from lightning_ddp_guard.taps.memory import local_shard


class Comparison:
    def __init__(self, job: Job, team: Team, inventory: Inventory, steps: Steps) -> None:
        self._job, self.team, self._inventory, self._steps = job, team, inventory, steps
        self._place, self._past = team.index(job.topology.rank), EarlierAudits()
        self.has_peers = len(set(team) & set(job.topology.batch)) > 1  # which work out a gradient each by itself

    def read(self, tensors: Mapping[str, Tensor], settings: Mapping[str, str | None]) -> str:
        """Returns one digest of all the tensors."""
        self._weights, self._settings = dict(zip(tensors, fingerprint.digests(list(tensors.values())))), settings
        return fingerprint.combine(self._weights.values())

    def opening(self, replica: Replica) -> Replica:
        self._latest = replace(replica, past=self._past)
        return self._latest

    def answer(self, message: Message | Memo, tensors: Callable[[], Mapping[str, Tensor]]) -> Iterator[Record]:
        if isinstance(message, EarlierAudits):
            self._past = message
            return
        replica = replace(self._latest, past=self._past)
        if isinstance(message, judged.ListTables):
            asked = self._place in message.ranks
            yield judged.Tables(replica, self._weights, self._settings) if asked else judged.Tables(replica)
        elif isinstance(message, judged.ListCauses):
            named = tensors() if self._place in message.ranks else {}
            causes = self._causes({name: named[name] for name in message.names if name in named})
            yield judged.Causes(replica, message.count, causes, self._steps.routes(causes) if causes else None)
        elif isinstance(message, judged.ShowValues):
            empty = judged.Values(replica, message)
            asked = self._place in message.ranks and bool(message.size)
            yield _with_values(empty, tensors()[message.names[0]]) if asked else empty

    def _causes(self, tensors: Mapping[str, Tensor]) -> dict[str, judged.Cause]:
        found, origins = {}, self._inventory.origins(tensors.values())
        for (name, tensor), origin in zip(tensors.items(), origins):
            state, local = optimizers.state_of(self._job, tensor), local_shard(tensor)
            dense = local.layout is torch.strided and type(local) in (Tensor, nn.Parameter) and not local.is_quantized
            found[name] = judged.Cause(
                self._weights[name],
                self._steps.gradients(name),
                "peers" if origin == "reducer" and self.has_peers else origin,
                trained=tensor.requires_grad and not self._latest.before_stage,
                state=fingerprint.combine(fingerprint.digests(state)) if state else None,
                size=local.numel() if dense else 0,
            )
        return found


def _with_values(empty: judged.Values, whole: Tensor) -> judged.Values:
    asked, tensor = empty.asked, local_shard(whole).detach()
    if asked.stop - asked.start > judged.MAX_VALUES:
        size, blocks = fingerprint.block_digests(tensor, asked.start, asked.stop, blocks=256)
        return replace(empty, block_size=size, blocks=blocks)
    values = tensor.reshape(-1)[asked.start : asked.stop].cpu()
    return replace(
        empty, values=(torch.view_as_real(values) if values.is_complex() else values).flatten().double().tolist()
    )
