"""What a driver tells the checks about its loop. Reading any of it runs no collective and changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypedDict

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.logs import LogEditor, Logs
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.core.topology import Among, Team, Topology
from lightning_ddp_guard.core.wording import Wording

if TYPE_CHECKING:
    import torch
    from torch.amp import GradScaler
    from torch.nn.parallel import DistributedDataParallel
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

Phase = Literal["training", "sanity check", "validation", "test", "prediction"]
# How the latest backward pass before a step went. An unseen one was not the loop's own.
Backward = Literal["synced", "unsynced", "unseen", "around the wrapper", "unwrapped"]
# Of the user's code.
Part = Literal["loop", "epoch", "step", "wrap", "optimizers", "training loaders", "evaluation loaders"]


class SavedState(TypedDict, total=False):
    """The guard's state in a checkpoint."""

    format: int
    epoch_orders: list[dict[str, str]]  # for each training loader of rank 0: the digest of some epochs' starts
    first_batches: list[dict[str, str]]  # the same of the first batch alone, for the first and the latest epoch
    global_batch: float
    peak_rates: list[list[float]]  # by optimizer and group


class Scheduled(Frozen):
    scheduler: LRScheduler
    each_step: bool  # else each epoch
    frequency: int = 1
    on_plateau: bool = False


class Limits(NamedTuple):
    batches_an_epoch: float  # infinite for a stream
    accumulation: int = 1
    max_epochs: int | None = None
    max_steps: int | None = None
    accumulation_is_known: bool = True  # a plain loop's is measured


class TrainerFacts(Frozen):
    """What only a Trainer knows."""

    logs: Logs
    devices: int
    nodes: int
    overfits: bool
    fast_dev_run: bool
    limits_training_batches: bool
    validates_at_epoch_end: bool
    converts_batchnorm: bool  # with torch's own conversion
    data_shards: int  # that its sampler cuts the data into
    stops: bool  # it was asked to, and may
    returns_predictions: bool  # and no callback writes them
    resumes_at_batch: int  # until the first batch of a resumed fit: how many of its epoch are done


class Job(Protocol):
    """A live view of one stage: `fit`, `validate`, `test` or `predict`."""

    stage: str
    topology: Topology
    device: torch.device
    model: torch.nn.Module
    resumed: SavedState | None  # empty for a checkpoint without the guard's state
    words: Wording
    has_trainer: bool

    @property
    def phase(self) -> Phase: ...
    @property
    def epoch(self) -> int: ...
    @property
    def step(self) -> int: ...
    @property
    def limits(self) -> Limits: ...
    @property
    def is_last_batch(self) -> bool:
        """Whether the training data has run out with the current batch."""

    def ends_an_epoch(self, index: int) -> bool:
        """Whether the current batch is known to be the last, by the data or by a limit."""

    @property
    def terminating(self) -> bool:
        """Whether the job has been asked to end, as by SIGTERM. Any thread may ask."""

    @property
    def automatic_optimization(self) -> bool:
        """Whether each batch makes one backward pass, and the loop steps the optimizer and its schedulers."""

    @property
    def ddp(self) -> DistributedDataParallel | None:
        """Of several, the one that ran last."""

    @property
    def wrappers(self) -> Sequence[DistributedDataParallel]: ...
    @property
    def syncs_gradients(self) -> bool:
        """Whether DDP or `fully_shard` would average those of a backward pass made now."""

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...
    @property
    def schedulers(self) -> Sequence[Scheduled]: ...
    @property
    def scaler(self) -> GradScaler | None: ...
    @property
    def uses_local_sgd(self) -> bool: ...
    @property
    def helpers(self) -> Sequence[object]:
        """The user's objects that take part in the loop beside the model, such as callbacks."""

    @property
    def trainer(self) -> TrainerFacts | None: ...

    def backward_before(self, optimizer: Optimizer) -> Backward | None:
        """During or right after its step. None where the loop's events tell all that is known."""

    def training_loaders(self) -> Sequence[object]: ...
    def training_iterators(self) -> Sequence[object]: ...
    def split_by_loader(self, batch: object) -> Sequence[object]:
        """A training batch as one part for each loader."""

    def evaluation_loaders(self) -> Sequence[object]: ...
    def evaluation_batch_limits(self) -> Sequence[float]: ...
    def hyperparameters(self) -> object: ...
    def loop_settings(self) -> Mapping[str, object]:
        """Those that must be equal on all ranks."""

    def library_versions(self) -> Mapping[str, str]: ...
    def line_of(self, part: Part) -> Line | None:
        """Where the user's code defines or starts it, if that is known. Any thread may ask."""


def uses_manual_optimization(job: Job) -> bool:
    """A Trainer's mode, in which DDP is armed by `manual_backward` and not by each forward pass."""
    return not job.automatic_optimization and job.trainer is not None


def team_of(job: Job, among: Among) -> Team:
    """A Trainer's own collectives keep all ranks in step, whichever models they train."""
    topology = job.topology
    if among == "all" or (among == "loop" and job.has_trainer):
        return topology.everyone
    return topology.data if among == "data" else topology.batch if among == "batch" else topology.model


Undo = Callable[[], None]


class Controls(Protocol):
    """What a repair may have the loop do. A driver raises `Unavailable` for what its loop cannot."""

    @property
    def logs(self) -> LogEditor: ...

    def shorten_epoch(self, batches: int) -> None:
        """As if the loaders had this many batches."""

    def drain_epoch(self, limit: int) -> int:
        """Use up and count the batches that the epoch's stream still holds, up to `limit`."""

    def end_epoch_after_this_batch(self) -> None: ...
    def restart_training_iterator(self) -> None: ...
    def peek_training_batch(self) -> object:
        """The next one, which is still delivered."""

    def skip_training_batches(self, count: int) -> None:
        """Load and drop them, before the epoch's first batch."""

    def cancel_batchnorm_conversion(self) -> Undo: ...
