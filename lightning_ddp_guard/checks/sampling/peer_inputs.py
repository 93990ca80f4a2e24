"""Notes what a tensor-parallel layer is given, which torch takes to be the same on all peers without looking."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lightning_ddp_guard.checks.sampling import places
from lightning_ddp_guard.checks.sampling.judges.peers import PeerInput, Sketch
from lightning_ddp_guard.checks.sampling.rules import MismatchedBatches
from lightning_ddp_guard.core.events import BackwardStarts, Point, WatchedBatchStarts
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.topology import Team, spanned
from lightning_ddp_guard.engine.observer import Context, Observer
from lightning_ddp_guard.taps import batches, compiler, fingerprint, memory, meshes, stack
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives

MAX_VALUES = 4096  # that are read of a tensor
SUMS = 13  # a prime, so that no layout puts one channel or position into one sum


class PeerInputs(Observer):
    """Loaders alone prove nothing: a step may broadcast one peer's batch, or declare its input sharded."""

    rules = (MismatchedBatches,)
    no_evidence = "no layer took its input to be the same on tensor-parallel peers"
    among = "batch"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._batch, self._seen = "", PeerInput("")
        self._compiled = self._is_shared_by_hand = False
        self._forward = self.batch_taps.nested()
        self.listen(WatchedBatchStarts, self._watch)

    def _watch(self, watched: WatchedBatchStarts) -> None:
        self._batch, self._compiled = _digest(watched.batch), compiler.is_compiled(self.job.model)
        self._seen = PeerInput(self._batch)
        if self._compiled:  # a tap on its layers would make it compile again
            tap_collectives(self.batch_taps, self._note_collective)
        else:
            meshes.tap_replicated_inputs(self._forward, self._note_input)
            self.listen(BackwardStarts, lambda _: self._forward.remove(), self._forward)

    def _note_collective(self, call: Collective) -> None:
        self._is_shared_by_hand |= set(self.team) <= set(dist.get_process_group_ranks(call.group))

    def _note_input(self, given: Tensor, lines: list[Team]) -> None:
        if not set(self.team) <= set(spanned(self.job.topology.rank, lines)) or memory.is_transformed(given):
            return
        self._forward.remove()
        self._seen = PeerInput(self._batch, sketch(given), given.requires_grad, stack.calling_line())
        if self.progress.count == 1:  # inputs of different sizes would not get through the layer's collective
            self.meet("peer-inputs", self._seen)

    def observe(self, point: Point) -> Iterator[PeerInput]:
        if point is Point.BATCH and (self._seen.given or (self._compiled and not self._is_shared_by_hand)):
            yield self._seen

    def locate(self, finding: Finding) -> Line | None:
        return places.of_loader(self.job, "train", "DistributedSampler", "DataLoader")


def _digest(batch: object) -> str:
    tensors = (leaf for leaf in batches.leaves(batch).values() if type(leaf) is Tensor and leaf.layout is torch.strided)
    found = fingerprint.digests([memory.thinned(leaf.detach(), MAX_VALUES) for leaf in tensors if not leaf.is_nested])
    return fingerprint.combine(found) if found else ""


@torch.no_grad()
def sketch(tensor: Tensor) -> Sketch:
    values, shape = memory.thinned(tensor.detach(), MAX_VALUES).flatten().cpu(), list(tensor.shape)
    if not values.is_floating_point():
        return Sketch(shape, fingerprint.combine(fingerprint.digests([values])))
    values = values.double().nan_to_num(0, 0, 0)
    sums = F.pad(values, (0, -len(values) % SUMS)).view(-1, SUMS).sum(0)
    return Sketch(shape, "", sums.tolist(), float(values.norm()))
