"""Without DDP, a loop may average its gradients by hand or, now and then, its weights. The second lets ranks drift."""

import torch

from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.engine.observer import Observer
from lightning_ddp_guard.taps import meshes, stack
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives
from lightning_ddp_guard.taps.memory import local_shard

STEPS_TO_WAIT = 512  # local SGD goes up to 500 steps without averaging


class AveragingByHand:
    def __init__(self, observer: Observer) -> None:
        self._job, self._taps = observer.job, observer.taps.nested()
        self.is_awaited = not self._job.has_trainer and self._job.topology.is_unsynced
        self._before_a_step = False
        if self.is_awaited:
            trained = (tensor for tensor in meshes.named_parameters(self._job.model).values() if tensor.requires_grad)
            self._largest = max(map(local_shard, trained), key=torch.numel)
            observer.listen(events.BackwardStarts, self._note_place, self._taps)
            observer.listen(events.OptimizerSteps, self._note_place, self._taps)
            tap_collectives(self._taps, self._note_collective)

    def _note_place(self, event: events.Event) -> None:
        self._before_a_step = isinstance(event, events.BackwardStarts)

    def _note_collective(self, call: Collective) -> None:
        if call.given is None or call.operation == "broadcast" or not self._carries_the_model(call.given):
            return
        if any(".fsdp." in frame.module for frame in stack.outward()):
            return
        if not self._before_a_step:
            raise Unavailable("ranks differ by design where their weights are averaged by hand")
        self._stop_waiting()

    def _carries_the_model(self, given: torch.Tensor) -> bool:
        """Tensor by tensor, flat, or pickled."""
        if not given.is_floating_point():
            return given.dtype == torch.uint8 and given.nbytes >= self._largest.nbytes
        return given.shape == self._largest.shape or (given.dim() == 1 and given.numel() >= self._largest.numel())

    def may_still_come(self, point: Point) -> bool:
        """Whether the ranks might yet average their weights, so that a difference proves nothing."""
        if self._job.epoch or self._job.step >= STEPS_TO_WAIT or point is Point.FIT_END:
            self._stop_waiting()
        return self.is_awaited

    def _stop_waiting(self) -> None:
        self.is_awaited = False
        self._taps.remove()
