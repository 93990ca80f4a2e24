"""What a check is: it observes on every rank, and rank 0 judges the records of all."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from lightning_ddp_guard.compat.patches import Patches
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.runtime.pulse import Pulse

if TYPE_CHECKING:
    from lightning_ddp_guard.runtime.run import Run

# The points that every rank reaches, in the order of a fit.
SETUP = "setup"  # before DDP wraps the model or copies rank 0's weights
DATA_READY = "data-ready"  # the training loaders are new
FIRST_BATCH = "first-batch"  # before its step
BATCH = "batch"  # an audited batch, after all its hooks
EVALUATION_END = "evaluation-end"
CHECKPOINT = "checkpoint"
EPOCH_END = "epoch-end"
FIT_END = "fit-end"


@dataclass(frozen=True)
class Passed:
    """The rule saw evidence from every rank."""

    rule: type[Rule]
    reason: str = ""


@dataclass(frozen=True)
class Skipped:
    rule: type[Rule]
    reason: str


@dataclass(frozen=True)
class Ask:
    """`answers = yield Ask(question)` gets every rank's `answer(question)`."""

    question: Any


@dataclass(frozen=True)
class Tell:
    """Every rank gets `hear(message)`."""

    message: Any


Judgement = Generator[Finding | Passed | Skipped | Ask | Tell, Any, None]


@dataclass(frozen=True)
class Alarm:
    """A finding made while ranks cannot meet. `fatal` overrides `fail_on`, except `"never"`."""

    finding: Finding
    fatal: bool | None = None


class Check:
    """Override what is needed: the auditor calls only that. An exception marks the check as crashed."""

    rules: ClassVar[tuple[type[Rule], ...]]
    no_evidence: ClassVar[str] = "nothing in this run gave it evidence"
    stages: ClassVar[tuple[str, ...]] = ("fit",)
    runs_alone: ClassVar[bool] = False  # on one process too
    is_repair: ClassVar[bool] = False  # runs only where `fix` names one of its rules
    needs_replicas: ClassVar[bool] = False
    needs_own_data: ClassVar[bool] = False

    sparse: tuple[str, ...] = ()  # events that it needs on audited batches only

    def __init__(self, run: "Run", options: Options, settings: Any) -> None:
        self.run = run
        self.options = options
        self.settings = settings  # its callback's own arguments

    def repairs(self, rule: type[Rule]) -> bool:
        return rule.id in self.options.fix and not self.options.ignores(rule.id)

    def considers(self, rule: type[Rule], subject: str) -> bool:
        return not self.options.ignores(rule.id, subject)

    # Events, on every rank.

    def attach(self) -> None:
        """Once a stage, before `SETUP`."""

    def model_wrapped(self) -> None:
        """DDP and the optimizers exist; a checkpoint's optimizer state is not loaded yet."""

    def training_starts(self) -> None:
        """A checkpoint is restored; the user's `on_train_start` has not run."""

    def epoch_starts(self) -> None:
        """After the user's hooks, and before the epoch's iterator unless it is the first."""

    def batch_fetched(self) -> None:
        """Before the guard notes whether this batch is the epoch's last."""

    def batch_starts(self, batch: Any) -> None:
        """Every training batch: constant work only, with no traffic and no device synchronisation."""

    def watch(self, patches: Patches) -> None:
        """An audited batch begins. `patches` are undone when it ends."""

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: Any) -> None: ...

    def batches_ended(self) -> None:
        """Before any `on_train_epoch_end`."""

    def evaluation_starts(self) -> None: ...

    def evaluation_batch_starts(self, batch: Any, loader: int) -> None: ...

    def save(self, state: dict[str, Any]) -> None:
        """Add plain values to the guard's state in a checkpoint."""

    # Audits.

    def observe(self, point: str) -> Any:
        """This rank's record, in JSON's types, or None."""

    def judge(self, point: str, records: list[Any]) -> Judgement:
        """On rank 0, and only where every rank has a record."""
        yield from ()

    def answer(self, question: Any) -> Any: ...

    def hear(self, message: Any) -> None: ...

    def triage(self, pulses: dict[int, Pulse]) -> Iterable[Alarm]:
        """On a watchdog's thread: read the pulses alone, and never a tensor."""
        return ()
