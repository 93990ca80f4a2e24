"""Reading a sharded model as one process would hold it."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_ddp_guard.checks.sampling.judges.peers import PeerInput
from lightning_ddp_guard.checks.sampling.peer_inputs import sketch
from lightning_ddp_guard.core.job import Backward
from lightning_ddp_guard.core.topology import Team, Topology, spanned
from lightning_ddp_guard.frameworks import layout
from lightning_ddp_guard.preflight.record.records import NotComparable, ProcessRecord
from lightning_ddp_guard.taps import meshes, stack
from lightning_ddp_guard.taps.tap import Taps


def whole(tensor: Tensor) -> Tensor:
    """For a DTensor this is a collective."""
    return tensor.detach().full_tensor() if meshes.is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def reshard(model: nn.Module) -> None:
    """After an evaluation, the next pass would use gathered copies of earlier weights."""
    for group in meshes.shard_groups(model):
        group.reshard()


def route(model: nn.Module) -> Backward | None:
    """Of a backward pass made now. None where the model is not sharded."""
    if groups := meshes.shard_groups(model):
        return "synced" if meshes.reduces_gradients(groups) else "unsynced"
    return "synced" if meshes.is_sharded(model) or layout.flattener_of(model) else None


def read_the_mesh(model: nn.Module, offered: DeviceMesh | None, record: ProcessRecord, taps: Taps) -> Topology:
    """On a rank. All that are not its peers count as having samples of their own."""
    peers = layout.of_meshes(model, 0, offered).batch
    topology = layout.of_meshes(model, dist.get_world_size() // len(peers), offered)
    if topology.sequence_lines:
        raise NotComparable("Ranks hold parts of each sequence. Check a configuration without context parallelism.")
    record.peers, record.job.words = peers, layout.words_for(topology, record.job.words, model, offered)

    def note_input(given: Tensor, lines: list[Team]) -> None:
        if record.peer_input is None and set(peers) <= set(spanned(topology.rank, lines)):
            record.peer_input = PeerInput("", sketch(given), given.requires_grad, stack.calling_line())

    if len(peers) > 1:
        meshes.tap_replicated_inputs(taps, note_input)
    return topology
