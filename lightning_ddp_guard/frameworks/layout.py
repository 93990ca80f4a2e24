"""A job's `Topology`, from its tensors' placements and the groups in which their gradients are averaged."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_ddp_guard.core.text import words_of
from lightning_ddp_guard.core.topology import Team, Topology, spanned
from lightning_ddp_guard.core.wording import Wording
from lightning_ddp_guard.engine.stage import GuardedStage
from lightning_ddp_guard.taps import meshes
from lightning_ddp_guard.taps.collectives import POINT_TO_POINT, Collective, tap_collectives

PIPELINE = "ranks send each other tensors, as the stages of a pipeline do"
# Placements say nothing of these two kinds of dimension, so the user's names for them have to.
_CUTS_SEQUENCES = words_of("cp context sp sequence seq ring ulysses")
_CUTS_LAYERS = words_of("pp pipe pipeline stage stages")
_FLATTENERS = {"torch.distributed.fsdp.fully_sharded_data_parallel": "FSDP1", "deepspeed": "DeepSpeed"}


def unknown(reason: str) -> Topology:
    return Topology(dist.get_rank(), dist.get_world_size(), why_unknown=reason)


def of_ddp(group: dist.ProcessGroup | DeviceMesh | None) -> Topology:
    if group is None:
        return Topology.of_replicas(dist.get_rank(), dist.get_world_size())
    line = meshes.ranks_of(group) if isinstance(group, DeviceMesh) else sorted(dist.get_process_group_ranks(group))
    return Topology(dist.get_rank(), dist.get_world_size(), (tuple(line),))


def flattener_of(model: nn.Module) -> str:
    """The library that keeps this model's weights in flat shards of its own, if one does."""
    homes = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    return next((name for home, name in _FLATTENERS.items() if any(h.startswith(home) for h in homes)), "")


def of_flat_shards(library: str, data_shards: int) -> Topology:
    if data_shards != dist.get_world_size():
        return unknown(f"under {library}, it cannot be told which ranks split the data")
    return replace(of_ddp(None), why_no_weights=f"under {library}, ranks keep weights in a form of their own")


def _meshes_of(model: nn.Module) -> list[DeviceMesh]:
    tensors = meshes.named_parameters(model).values()
    return list(dict.fromkeys(tensor.device_mesh for tensor in tensors if meshes.is_distributed(tensor)))


def _named_lines(roots: Iterable[DeviceMesh]) -> dict[Team, str]:
    pairs = (zip(meshes.lines_of(root), root.mesh_dim_names or [""] * root.ndim) for root in roots)
    return {line: name for pair in pairs for line, name in pair if len(line) > 1}


def of_meshes(model: nn.Module, data_shards: int, offered: DeviceMesh | None = None) -> Topology:
    """`data_shards` is what the loader deals to, or 0; `offered` is the framework's own mesh."""
    rank, placed = dist.get_rank(), _meshes_of(model)
    named = _named_lines([*map(meshes.root_of, placed), *filter(None, [offered])])
    widest = max((group.mesh_info.mesh for group in meshes.shard_groups(model)), key=DeviceMesh.size, default=None)
    averaged = _finest(meshes.lines_of(widest), named, rank) if widest else []
    sequence = [line for line in averaged if words_of(named.get(line, "")) & _CUTS_SEQUENCES]
    data = [line for line in averaged if line not in sequence]
    batch = _beyond(averaged, (line for mesh in placed for line in meshes.lines_of(mesh)), rank)
    # Other dimensions are copies of this model only if the data is split along them too.
    left = _beyond([*averaged, *batch], (n for n in named if not words_of(named[n]) & _CUTS_LAYERS), rank)
    choices = (left, *([line] for line in left))
    unsynced = next((lines for lines in choices if math.prod(map(len, (*data, *lines))) == data_shards), [])
    return Topology(
        rank, dist.get_world_size(), (*data, *unsynced), tuple(batch), tuple(sequence), bool(placed), bool(unsynced)
    )


def _finest(lines: Sequence[Team], named: Iterable[Team], rank: int) -> list[Team]:
    """The dimensions that were flattened into these."""
    whole = spanned(rank, lines)
    parts = _beyond([], (line for line in named if set(line) <= set(whole)), rank)
    return parts if spanned(rank, parts) == whole else [line for line in lines if len(line) > 1]


def _beyond(known: Sequence[Team], lines: Iterable[Team], rank: int) -> list[Team]:
    """Those that leave what is spanned so far."""
    found: list[Team] = []
    for line in lines:
        if len(line) > 1 and set(line) & set(spanned(rank, [*known, *found])) == {rank}:
            found.append(line)
    return found


def give_up_on_a_pipeline(stage: GuardedStage) -> None:
    """Its stages show only when they first send, and each of its ranks then sends or receives."""
    first_batch = stage.taps.nested()

    def note(call: Collective) -> None:
        if call.operation == POINT_TO_POINT:
            stage.drop(lambda kind: kind.among in ("model", "data", "batch"), PIPELINE)
        if call.operation == POINT_TO_POINT or stage.loop.progress.count > 1:
            first_batch.remove()

    tap_collectives(first_batch, note)


def words_for(topology: Topology, words: Wording, model: nn.Module, offered: DeviceMesh | None = None) -> Wording:
    """Fixes for a job in which not every rank has samples of its own, or that DDP does not wrap."""
    words = replace(words, is_sharded=topology.is_sharded)
    if len(topology.data) in (1, topology.world_size):
        return words
    roots = [*filter(None, [offered]), *map(meshes.root_of, _meshes_of(model))]
    names = [_named_lines(roots).get(line) for line in topology.data_lines]
    if len(names) > 1 or not names[0]:
        group = "data_parallel_group"
        return words.for_group(group, f"{group}.rank()")
    group = f'mesh["{names[0]}"]'
    if offered and topology.data in meshes.lines_of(offered):
        group = f'{words.mesh}["{_named_lines([offered])[topology.data]}"]'
    return words.for_group(group, f"{group}.get_local_rank()")
