"""Decides when training under the guard begins: where DDP wraps a model, or where all ranks step without it."""

from collections.abc import Callable
from weakref import WeakKeyDictionary, finalize

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.core.status import BRIEF_SECONDS
from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.core.wording import Wording
from lightning_ddp_guard.frameworks.loop import models, topology
from lightning_ddp_guard.frameworks.loop.job import LoopJob
from lightning_ddp_guard.frameworks.loop.meeting import Meetings
from lightning_ddp_guard.frameworks.loop.models import Wrapped
from lightning_ddp_guard.frameworks.loop.optimizers import tensors_of
from lightning_ddp_guard.frameworks.loop.passes import Passes
from lightning_ddp_guard.frameworks.loop.reseeding import Reseeding
from lightning_ddp_guard.frameworks.loop.stages import Stages
from lightning_ddp_guard.frameworks.loop.training import Training
from lightning_ddp_guard.frameworks.loop.wording import words_of_the_caller
from lightning_ddp_guard.taps.census import Census
from lightning_ddp_guard.taps.collectives import POINT_TO_POINT, Collective, tap_collectives
from lightning_ddp_guard.taps.fingerprint import combine, digests
from lightning_ddp_guard.taps.layers import is_recomputing
from lightning_ddp_guard.taps.patches import Call
from lightning_ddp_guard.taps.tap import Taps

SECONDS_TO_FOLLOW = 60  # for ranks that have just met
# By the number of the step. One rank may be fitting something alone, while the others wait for it.
_SECONDS_TO_MEET = {1: BRIEF_SECONDS, 2: 0.5, 4: 0.5, 8: 0.5, 16: 0.5}


class Starts:
    def __init__(self, stages: Stages, taps: Taps, when_unused: Callable[[], None]) -> None:
        self._stages, self._when_unused = stages, when_unused
        self._census, self._meetings = Census(taps), Meetings()
        taps.defer(self._meetings.close)
        self.passes = Passes(self._census, Reseeding(taps))
        self.training: Training | None = None
        self._words = words_of_the_caller(Wording())
        self._wrapped: WeakKeyDictionary[DistributedDataParallel, Wrapped] = WeakKeyDictionary()
        self._lone_steps: int | None = 0  # None once DDP has been seen, or the ranks have met without it
        self._splits_the_model = False
        self._until_training = taps.nested()
        tap_collectives(self._until_training, self._note_collective)

    def _new_job(self, layout: Topology) -> LoopJob:
        self._words = words_of_the_caller(self._words)
        return LoopJob(layout, self._words, self._census, self.passes)

    def _follow(self, name: str) -> Callable[[], object]:
        return lambda: self._meetings.agree(f"{name}/follow", SECONDS_TO_FOLLOW)

    def group_is_made(self) -> None:
        """NCCL's ranks need not get here together. Those that do not are watched from their next meeting on."""
        if self._census.all(DistributedDataParallel):
            self._lone_steps = None
            self._stages.report.say("warning: DDP wrapped a model before watch() was called, so it is not checked.")
        if self._meetings.agree("setup", BRIEF_SECONDS):
            self._stages.begin_setup(self._new_job(topology.of_replicas()), self._follow("setup"))

    def wraps(self, init: Call, wrapper: DistributedDataParallel, /, *args: object, **kwargs: object) -> None:
        self._lone_steps = None
        self._until_training.remove()
        if topology.names_a_subgroup((*args, *kwargs.values())):  # perhaps not all ranks are here
            self._stages.excuse(topology.SUBGROUP)
            return
        job, before = self._new_job(topology.of_replicas()), self._stages.current
        untrained = before.job.wrapped if before and self.training and not self.training.has_begun else []

        def wrap() -> None:
            init(wrapper, *args, **kwargs)
            self._wrapped[wrapper] = Wrapped(wrapper)
            finalize(wrapper, self._when_unused).atexit = False
            for wrapped in (*untrained, self._wrapped[wrapper]):
                job.add_wrapper(wrapped)
            self.training, self.passes.epoch = None, []

        self.training = Training(self._stages.begin(job, wrap), self._wrapped.get)

    def steps_without_ddp(self, optimizer: Optimizer) -> None:
        if self._lone_steps is None:
            return
        self._lone_steps += 1
        if (seconds := _SECONDS_TO_MEET.get(self._lone_steps)) is None:
            return
        trained, name = tensors_of(optimizer), f"step/{self._lone_steps}"
        owners = models.owners_of(trained, self._census)
        layout = topology.without_ddp(owners, trained, self._splits_the_model)
        shapes = [tuple(tensor.shape) for model in owners for tensor in model.parameters()]
        told = combine([layout.data_shards, layout.why_no_replicas or (shapes, self._experiment(optimizer))])
        if (alike := self._meetings.agree(name, seconds, told)) is None:
            return
        self._lone_steps = None
        self._until_training.remove()
        if alike and owners and layout.data_shards == layout.world_size:
            job = self._new_job(layout)
            job.add_models(*owners)
            self.training = Training(self._stages.begin(job, self._follow(name)), self._wrapped.get)
        else:
            self._stages.excuse("DDP wraps no model, and the ranks do not seem to be copies of one")

    def _experiment(self, optimizer: Optimizer) -> list[object]:
        """Ranks that share out no data may each be training a model of their own, as in a sweep or an ensemble."""
        links = (link for one in self.passes.current() for link in chain.links(one.loader))
        if any(chain.deals_to(link) > 1 for link in links):
            return []
        numbers = [value for group in optimizer.param_groups for value in group.values() if isinstance(value, float)]
        return [*digests(tensors_of(optimizer)), *numbers]

    def _note_collective(self, call: Collective) -> None:
        """Pipelines send, and split layers reduce inside the backward pass. Averaging by hand comes after it."""
        self._splits_the_model |= call.operation == POINT_TO_POINT or is_recomputing()
