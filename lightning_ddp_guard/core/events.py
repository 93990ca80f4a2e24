"""What happens in a loop, on one rank. To follow a value, search for its event's name."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING

from lightning_ddp_guard.core.job import SavedState
from lightning_ddp_guard.core.logs import Logged
from lightning_ddp_guard.core.record import Frozen

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class Point(str, Enum):
    """Where ranks compare what they saw, in the order of a fit."""

    REPAIRS = "repairs"  # they agree on which to make
    SETUP = "setup"  # before DDP wraps the model or copies rank 0's weights
    DATA_READY = "data-ready"  # the training loaders are new
    FIRST_BATCH = "first-batch"  # before its step
    BATCH = "batch"  # an audited batch, after all its hooks
    FIRST_PREDICTIONS = "first-predictions"  # early, since ranks may finish far apart
    EVALUATION_END = "evaluation-end"  # of a prediction too
    CHECKPOINT = "checkpoint"
    EPOCH_END = "epoch-end"
    FIT_END = "fit-end"


class Event(Frozen):
    pass


# Every driver reports these.


class ModelWrapped(Event):
    """DDP and the optimizers exist; a checkpoint's optimizer state is not loaded yet."""


class TrainingStarts(Event):
    """A checkpoint is restored; none of the user's training hooks has run."""


class EpochStarts(Event):
    """After the user's hooks, and before the epoch's iterator unless it is the first."""

    audited: bool  # of many very short epochs, only some are


class BatchFetched(Event):
    """Before it is noted whether this training batch is the epoch's last."""


class BatchStarts(Event):
    """Every training batch: constant work only, with no traffic and no device synchronisation."""


class WatchedBatchStarts(Event):
    """This batch is audited, or leads up to an audit."""

    batch: object  # None in a plain loop that is found to train only once the forward pass is over


class BackwardStarts(Event):
    loss: Tensor
    synced: bool  # it takes part in DDP's all-reduce


class BackwardEnds(Event):
    synced: bool


class OptimizerSteps(Event):
    """Before the step of one of the job's own optimizers."""

    optimizer: Optimizer


class BatchesEnded(Event):
    """Before any hook at the end of the training epoch."""


class DataGoesOn(Event):
    """A plain loop's training loader has run out, and gives batches again."""


class TrainingEnds(Event):
    """Before any of the user's hooks for that."""


class EvaluationStarts(Event):
    audited: bool


class EvaluationBatchStarts(Event):
    number: int  # from 1, over all loaders


class EvaluationStepEnds(Event):
    outputs: object


class EvaluationHooksStart(Event):
    """Before the user's hooks at the end of an evaluation."""


class StateIsSaved(Event):
    state: SavedState  # observers add to it


class OnRequest(Event):
    """A driver reports these only while someone listens. One that cannot raises `Unavailable`; the check is skipped."""


class LoadersAreBuilt(OnRequest):
    """Before and after the user's code that makes training or validation loaders in a fit."""

    done: bool


class LoaderPrepared(OnRequest):
    given: object  # the user's
    prepared: object  # what the framework made of it
    training: bool


class TrainingLoadersReady(OnRequest):
    """They are new, and their lengths are known."""


class BatchIsAwaited(OnRequest):
    """Before and after the loop fetches a training batch."""

    done: bool


class BatchDelivered(OnRequest):
    """A training batch, still on the host, before anything has changed it in place."""

    batch: object
    loader: int | None = None  # its place, where each training loader delivers on its own


class TrainingStep(OnRequest):
    """Before and after the user's step, without the hooks around it."""

    done: bool


class StopRequested(OnRequest):
    """From inside the statement that asks the loop to stop."""


class EvaluationLoadersReady(OnRequest):
    """Before their iterators are made."""


class EvaluationBatchDelivered(OnRequest):
    """As `BatchDelivered`, in an evaluation or a prediction."""

    batch: object
    loader: int


class GatherCalled(OnRequest):
    """From inside the framework's own gather, which takes nested collections."""

    data: object


class EvaluationBatchesEnded(OnRequest):
    """Before any of their values is reduced."""


class ValueLogged(OnRequest):
    item: Logged


class EpochValueIsRead(OnRequest):
    """Before a key's epoch value is worked out, which may reduce it."""

    item: Logged
    unreduced: Callable[[], list[str]]  # the names that this read goes on to reduce, in order


class FinalRead(OnRequest):
    """Before and after every rank reads all its epoch values: for each evaluation loader, and for the epoch."""

    done: bool


class MonitorReads(OnRequest):
    """The logged values are reduced, and a checkpoint, early stop or plateau scheduler is about to read one."""
