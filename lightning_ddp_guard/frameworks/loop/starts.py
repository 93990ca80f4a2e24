"""Decides when training under the guard begins: where DDP wraps a model on all ranks, or else where they all step."""

from collections.abc import Callable
from weakref import WeakKeyDictionary, finalize

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.core.status import BRIEF_SECONDS
from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.core.wording import Wording
from lightning_ddp_guard.frameworks import layout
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
from lightning_ddp_guard.taps import meshes
from lightning_ddp_guard.taps.census import Census
from lightning_ddp_guard.taps.collectives import POINT_TO_POINT, Collective, tap_collectives
from lightning_ddp_guard.taps.fingerprint import combine, digests
from lightning_ddp_guard.taps.layers import is_recomputing
from lightning_ddp_guard.taps.loaders import IndexTaps, Loader, length_of
from lightning_ddp_guard.taps.patches import Call
from lightning_ddp_guard.taps.tap import Taps

SECONDS_TO_FOLLOW = 60  # for ranks that have just met
# By the number of the step. One rank may be fitting something alone, while the others wait for it.
_SECONDS_TO_MEET = {1: BRIEF_SECONDS, 2: 0.5, 4: 0.5, 8: 0.5, 16: 0.5}
_APART = "groups of ranks train models of their own, and do not keep in step"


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
        self._sends = self._reduces_in_backward = False
        self._until_training = taps.nested()
        meshes.follow_sharding(taps)
        tap_collectives(self._until_training, self._note_collective)
        self._indices = IndexTaps(self._until_training)

    def iterates(self, loader: Loader) -> None:
        """A job that is first seen at a step has made its first epoch's iterator by then."""
        if self.training:
            self.training.iterates(loader)
        elif self._lone_steps == 0:
            self._indices.follow(loader, lambda _, indices: indices)

    def _new_job(self, found: Topology) -> LoopJob:
        self._words = words_of_the_caller(self._words)
        return LoopJob(found, self._words, self._census, self.passes)

    def _follow(self, name: str) -> Callable[[], object]:
        return lambda: self._meetings.agree(f"{name}/follow", SECONDS_TO_FOLLOW)

    def group_is_made(self) -> None:
        """NCCL's ranks need not get here together. Those that do not are watched from their next meeting on."""
        if self._census.all(DistributedDataParallel):
            self._lone_steps = None
            self._stages.report.say("warning: DDP wrapped a model before watch() was called, so it is not checked.")
        if self._meetings.agree("setup", BRIEF_SECONDS):
            self._stages.begin_setup(self._new_job(layout.of_ddp(None)), self._follow("setup"))

    def wraps(self, init: Call, wrapper: DistributedDataParallel, /, *args: object, **kwargs: object) -> None:
        if topology.names_a_subgroup((*args, *kwargs.values())):  # not all ranks need be here, so they meet at a step
            init(wrapper, *args, **kwargs)
            if self._lone_steps is not None:
                self._wrapped[wrapper] = Wrapped(wrapper)
                finalize(wrapper, self._when_unused).atexit = False
            return
        self._lone_steps = None
        self._until_training.remove()
        job, before = self._new_job(layout.of_ddp(None)), self._stages.current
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
        name, wrappers = f"step/{self._lone_steps}", list(self._wrapped)
        owners = [wrapper.module for wrapper in wrappers] or models.trained_by(tensors_of(optimizer), self._census)
        model = models.as_one(owners)
        found = self._topology(model, optimizer, wrappers)
        if (alike := self._meetings.agree(name, seconds, self._likeness(found, model, optimizer))) is None:
            return
        self._lone_steps = None
        self._until_training.remove()
        if not alike or found.why_unknown:
            self._stages.excuse(found.why_unknown or (_APART if found.why_no_replicas else topology.NO_COPIES))
            return
        job = self._new_job(found)
        job.add_models(*owners)
        job.words = layout.words_for(found, job.words, model)
        for wrapper in wrappers:
            job.add_wrapper(self._wrapped[wrapper])
            self._wrapped[wrapper].latest_pass = "synced"  # nothing else was seen of it
        if found.why_no_replicas:  # it may hold none of the model's tensors, and that is the fault
            job.stepping.lead_with(optimizer)
        self.training = Training(self._stages.begin(job, self._follow(name)), self._wrapped.get)

    def _topology(self, model: nn.Module, optimizer: Optimizer, wrappers: list[DistributedDataParallel]) -> Topology:
        if self._sends:
            return layout.unknown(layout.PIPELINE)
        if wrappers:
            return topology.of_subgroups(wrappers)
        return topology.without_ddp(model, tensors_of(optimizer), self._data_shards(), self._reduces_in_backward)

    def _likeness(self, found: Topology, model: nn.Module, optimizer: Optimizer) -> str:
        """What must be the same on all ranks for them to be audited together."""
        if not found.why_no_replicas:
            return combine([[tuple(tensor.shape) for tensor in model.parameters()], self._experiment(optimizer)])
        # Groups that train models of their own need not keep in step, unless their epochs are equally long.
        apart = len(found.model) < found.world_size
        return combine([found.why_no_replicas, [length_of(one.loader) for one in self.passes.current() if apart]])

    def _data_shards(self) -> int:
        links = (link for one in self.passes.current() for link in chain.links(one.loader))
        return max(map(chain.deals_to, links), default=0)

    def _experiment(self, optimizer: Optimizer) -> list[object]:
        """Ranks that share out no data may each be training a model of their own, as in a sweep or an ensemble."""
        if self._data_shards() > 1:
            return []
        numbers = [value for group in optimizer.param_groups for value in group.values() if isinstance(value, float)]
        return [*digests(tensors_of(optimizer)), *numbers]

    def _note_collective(self, call: Collective) -> None:
        """Pipelines send, and split layers reduce inside the backward pass. Averaging by hand comes after it."""
        self._sends |= call.operation == POINT_TO_POINT
        self._reduces_in_backward |= is_recomputing()
