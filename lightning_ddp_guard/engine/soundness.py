"""Whether the ranks of a job that the guard has stopped hold weights that are worth a checkpoint."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.core.topology import key_of
from lightning_ddp_guard.taps import ddp, fingerprint, meshes
from lightning_ddp_guard.taps.collective_log import CollectiveLog
from lightning_ddp_guard.taps.memory import local_shard


class Weights(Frozen):
    digests: Mapping[str, str]  # by the team that holds the same bytes
    are_finite: bool
    collectives: Mapping[str, int]  # so far, by group


def read(job: Job) -> Weights:
    named, ignored = meshes.named_parameters(job.model), ddp.ignored_names(job.model)
    named = {name: tensor for name, tensor in named.items() if not torch.nn.parameter.is_lazy(tensor)}
    replicas_of, on_purpose = meshes.ReplicaFinder(job.topology), set(meshes.ignored_ids(job.model))
    teams: dict[str, list[Tensor]] = {}
    for name, tensor in named.items():
        if name not in ignored and id(tensor) not in on_purpose and not job.topology.why_no_weights:
            teams.setdefault(key_of(replicas_of(tensor)), []).append(tensor)
    digests = {team: fingerprint.combine(fingerprint.digests(tensors)) for team, tensors in teams.items()}
    shards = (local_shard(tensor).detach() for tensor in named.values() if tensor.requires_grad)
    finite = all(bool(shard.isfinite().all()) for shard in shards if shard.layout is torch.strided)
    return Weights(digests, finite, CollectiveLog().enqueued() if job.topology.world_size > 1 else {})


def why_not_sound(by_rank: Sequence[Weights]) -> str:
    """Empty where they are."""
    if not all(weights.are_finite for weights in by_rank):
        return "the weights are not finite"
    if _differ([weights.digests for weights in by_rank]):
        return "the ranks' weights differ"
    return "the ranks' collectives are out of step" if _differ([weights.collectives for weights in by_rank]) else ""


def _differ(tables: Sequence[Mapping[str, object]]) -> bool:
    first: dict[str, object] = {}
    return any(first.setdefault(key, value) != value for table in tables for key, value in table.items())
