"""A plain loop as a `Job`. The driver fills it in as it learns."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.core.job import Backward, Limits, Part, Phase, SavedState, Scheduled
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.core.wording import Wording
from lightning_ddp_guard.frameworks.loop import models
from lightning_ddp_guard.frameworks.loop.models import Wrapped
from lightning_ddp_guard.frameworks.loop.optimizers import Optimizers, holds_any, tensors_of
from lightning_ddp_guard.frameworks.loop.passes import Passes
from lightning_ddp_guard.taps import loaders, meshes, stack
from lightning_ddp_guard.taps.census import Census

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

_FRAMEWORKS = ("lightning", "lightning_fabric", "accelerate", "transformers")


class LoopJob:
    stage = "fit"
    phase: Phase = "training"
    resumed: SavedState | None = None
    trainer = None
    has_trainer = False
    automatic_optimization = False  # a batch may make any number of backward passes and steps
    is_last_batch = False  # that is known only afterwards
    uses_local_sgd = False  # the driver ends the checks that it would mislead, whenever it sets in

    def __init__(self, topology: Topology, words: Wording, census: Census, passes: Passes) -> None:
        self.topology, self.words, self.census, self.passes = topology, words, census, passes
        self.device, self.model = torch.device("cpu"), nn.Module()
        self.epoch = self.step = 0
        self.limits = Limits(math.inf, accumulation_is_known=False)  # a loop may leave its loader, or go round it
        self.terminating = False
        self.parameter_ids: set[int] = set()
        self.wrapped: list[Wrapped] = []
        self.latest: Wrapped | None = None  # the wrapper of the latest training forward pass
        self.stepping = Optimizers(census)
        self.schedulers: Sequence[Scheduled] = ()
        self.helpers: Sequence[object] = ()
        self.lines: dict[Part, Line | None] = {"loop": stack.calling_line()}  # which wraps the model, if any does
        self.models: list[nn.Module] = []
        self._shard_groups: Sequence[FSDPParamGroup] = ()

    def add_models(self, *added: nn.Module) -> None:
        self.models += [model for model in added if not any(model is known for known in self.models)]
        self.model = models.as_one(self.models)
        self.parameter_ids = set(map(id, meshes.named_parameters(self.model).values()))
        self._shard_groups = meshes.shard_groups(self.model)
        self.device = next((tensor.device for tensor in self.model.parameters()), self.device)

    def add_wrapper(self, wrapped: Wrapped) -> None:
        if (wrapper := wrapped.wrapper()) is not None:
            self.wrapped.append(wrapped)
            self.latest = wrapped
            self.add_models(wrapper.module)

    def name_unwrapped_modules(self) -> None:
        known = self.parameter_ids
        strays = [t for optimizer in self.optimizers for t in tensors_of(optimizer) if id(t) not in known]
        self.helpers = [models.unwrapped(models.owners_of(strays, self.census))] if strays else ()

    def let_go(self) -> None:
        """Of all that takes up a device's memory."""
        self.model, self.models, self.stepping = nn.Module(), [], Optimizers(self.census)
        self.schedulers = self.helpers = self._shard_groups = ()
        self.parameter_ids = set()

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return self.latest.wrapper() if self.latest else None

    @property
    def wrappers(self) -> Sequence[DistributedDataParallel]:
        return [wrapper for wrapped in self.wrapped if (wrapper := wrapped.wrapper()) is not None]

    @property
    def syncs_gradients(self) -> bool:
        """DDP decides that in the forward pass, where the driver asks it."""
        return meshes.reduces_gradients(self._shard_groups)

    def ends_an_epoch(self, index: int) -> bool:
        return False

    def wrapped_of(self, optimizer: Optimizer) -> Sequence[Wrapped]:
        if len(self.wrapped) == 1 and self.stepping.leads(optimizer):
            return self.wrapped
        return [wrapped for wrapped in self.wrapped if holds_any(optimizer, wrapped.parameter_ids)]

    def backward_before(self, optimizer: Optimizer) -> Backward | None:
        if not self.wrapped:
            return None if self.topology.is_sharded else "unwrapped"
        unsynced = (one.latest_pass for one in self.wrapped_of(optimizer) if one.latest_pass != "synced")
        return next(unsynced, "synced")

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.stepping.listed

    @property
    def scaler(self) -> GradScaler | None:
        return next((one for one in reversed(self.census.all(GradScaler)) if vars(one).get("_enabled")), None)

    def training_loaders(self) -> Sequence[object]:
        if not (passes := self.passes.current()):
            raise Unavailable("no DataLoader feeds this loop")
        return [one.loader for one in passes]

    def training_iterators(self) -> Sequence[object]:
        return [one.iterator() for one in self.passes.epoch]

    def split_by_loader(self, batch: object) -> Sequence[object]:
        return cast(Sequence[object], batch or [None] * len(self.passes.current()))  # the driver lists the parts

    def evaluation_loaders(self) -> Sequence[object]:
        trained = [one.loader.dataset for one in self.passes.epoch]
        others = [loader for loader in self.passes.evaluated.values() if not any(loader.dataset is d for d in trained)]
        # Those that every rank has come first, so that a place means the same on all.
        return sorted(others, key=lambda loader: chain.deals_to(loaders.sampler_of(loader)) == 1) if trained else ()

    def evaluation_batch_limits(self) -> Sequence[float]:
        return [0 if id(loader) in self.passes.completed else math.inf for loader in self.evaluation_loaders()]

    def hyperparameters(self) -> object:
        return {}

    def loop_settings(self) -> Mapping[str, object]:
        return {}

    def library_versions(self) -> Mapping[str, str]:
        return {name: str(vars(sys.modules[name]).get("__version__")) for name in _FRAMEWORKS if name in sys.modules}

    def line_of(self, part: Part) -> Line | None:
        """Where the user's code first did it."""
        line = self.passes.evaluated_at if part == "evaluation loaders" else self.lines.get(part)
        return line or self.lines["loop"]
