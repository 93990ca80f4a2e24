"""The callbacks that users list. They carry options; one driver does the work, however many there are."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from lightning_ddp_guard import watching
from lightning_ddp_guard.checks import defaults
from lightning_ddp_guard.checks.batchnorm.settings import BatchNormSettings
from lightning_ddp_guard.checks.families import FAMILIES
from lightning_ddp_guard.checks.queues.settings import QueueSettings
from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core import options
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.frameworks.trainer import ending, launchers
from lightning_ddp_guard.frameworks.trainer.driver import RUNNING, TrainerDriver, add_last_state
from lightning_ddp_guard.frameworks.trainer.namespaces import Callback, LightningModule, Strategy, Trainer
from lightning_ddp_guard.preflight import rules as _parity_rules  # noqa: F401  (`ignore` takes their ids too)
from lightning_ddp_guard.report import stop
from lightning_ddp_guard.report.for_parent import ReportForParent


class _Guard(Callback):
    """Subclasses pass on `**kwargs: Any`, which LightningCLI follows to the options here; `Unpack` would hide them."""

    _family: ClassVar[str | None] = None  # None: all of them
    _settings: object = None

    def __init__(
        self,
        *,
        fail_on: str | None = None,
        ignore: str | list[str] | None = None,
        fix: bool | int | str | list[str] | None = None,
        report_dir: str | Path | None = None,
        every_n_steps: int | float | None = None,
        hang_timeout: float | None = None,
        on_hang: str | None = None,
    ) -> None:
        """An option that is not given comes from its variable, such as `DDP_GUARD_FAIL_ON`, or pyproject.toml.

        Args:
            fail_on: The least severity that stops the job: "error" (the default), "warning" or "never".
            ignore: Rule ids to leave out, or "rule:glob" to leave out some subjects.
            fix: True for every safe repair, or rule ids. Off by default.
            report_dir: Where the report goes. By default, ddp_guard/ in the run's log folder.
            every_n_steps: Batches between audits. By default 100, or more where audits prove costly.
            hang_timeout: Seconds without progress before a hang is diagnosed. By default 120.
            on_hang: What to do about a stalled rank: "report" (the default) or "abort".
        """
        self._given = options.parse_given(
            fail_on=fail_on,
            ignore=ignore,
            fix=fix,
            report_dir=report_dir,
            every_n_steps=every_n_steps,
            hang_timeout=hang_timeout,
            on_hang=on_hang,
        )
        self._for_parent = ReportForParent()

    @property
    def findings(self) -> list[Finding]:
        """All that the guard has found under the latest Trainer, also in the parent of spawned ranks."""
        report = self._for_parent.read()
        return list(report.findings) if report else []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        start(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        add_last_state(trainer, checkpoint)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self is guards_of(trainer)[0]:
            reraise_in_parent(trainer.strategy, self, exception)


class DDPGuard(_Guard):
    """Every check, on any strategy."""


class SamplerGuard(_Guard):
    """Which samples reach which rank, and in which order."""

    _family = "SamplerGuard"


class MetricSyncGuard(_Guard):
    """What is logged, and what acts on it."""

    _family = "MetricSyncGuard"


class SyncBatchNormGuard(_Guard):
    """BatchNorm on small local batches."""

    _family = "SyncBatchNormGuard"

    def __init__(self, require: bool = False, min_batch_size: int = 16, **kwargs: Any) -> None:
        """Choose when unsynchronised BatchNorm counts.

        Args:
            require: Make every unsynchronised layer in training mode an error.
            min_batch_size: Warn when a layer sees fewer samples than this on a rank.
        """
        super().__init__(**kwargs)
        self._settings = BatchNormSettings.parse(require, min_batch_size)


class QueueGuard(_Guard):
    """Queues, memory banks and other state that gradients do not carry."""

    _family = "QueueGuard"

    def __init__(self, queues: str | list[str] | None = None, **kwargs: Any) -> None:
        """Queues are found by how they are written.

        Args:
            queues: Globs on the qualified names of more tensors to treat as queues.
        """
        super().__init__(**kwargs)
        self._settings = QueueSettings.parse(queues)


class LRScalingGuard(_Guard):
    """Learning rates, schedules and accumulation against the global batch."""

    _family = "LRScalingGuard"

    def __init__(
        self,
        reference_lr: float | list[float] | None = None,
        reference_batch_size: int | None = None,
        rule: str | Callable[[float], float] = "auto",
        **kwargs: Any,
    ) -> None:
        """Declare the recipe that the learning rate must follow from.

        Args:
            reference_lr: The peak learning rate that worked, or one for each optimizer.
            reference_batch_size: The global batch that it worked at.
            rule: "linear", "sqrt", "none", "auto" (anything from sqrt to linear), or a function from the
                ratio of the batches to the factor on the learning rate.
        """
        super().__init__(**kwargs)
        self._settings = Reference.parse(reference_lr, reference_batch_size, rule)


class LossGuard(_Guard):
    """What the loss is made of on each rank."""

    _family = "LossGuard"


class DivergenceGuard(_Guard):
    """Whether the ranks are still copies of each other."""

    _family = "DivergenceGuard"


class HangGuard(_Guard):
    """Uneven data, deadlocks, and ranks that stall or die."""

    _family = "HangGuard"


def guards_of(trainer: Trainer) -> list[_Guard]:
    """The strategy's own guard first."""
    candidates = [getattr(trainer.strategy, "_guard", None), *vars(trainer)["callbacks"]]
    return [candidate for candidate in candidates if isinstance(candidate, _Guard)]


def start(trainer: Trainer) -> None:
    """Guard the stage that is being set up, unless that has begun."""
    if not options.switched_off() and trainer not in RUNNING:
        watching.leave_it_to_the_trainer()
        guards = guards_of(trainer)
        TrainerDriver(trainer, _plan(guards), [guard._for_parent for guard in guards])


def _plan(guards: Sequence[_Guard]) -> Plan:
    general = [guard._given for guard in guards if guard._family is None]
    watched, reference = watching.current_request()
    general += [watched] if watching.request else []
    families = {}
    usual = defaults.by_family(
        reference or next((g._settings for g in guards if isinstance(g._settings, Reference)), None)
    )
    for name, family in FAMILIES.items():
        named = [guard for guard in guards if guard._family == name]
        if any(guard._settings != named[0]._settings for guard in named):
            raise ValueError(f"The Trainer has {len(named)} {name} callbacks that disagree. Keep one.")
        if named or general:
            chosen = options.resolve(*(guard._given for guard in named), *general)
            own = (named[0]._settings if named else None) or usual.get(name)
            families[name] = family, Settings(chosen, own)
    whole_run = options.resolve(*(guard._given for guard in guards if guard._family), *general)
    return Plan(whole_run, families)


def reraise_in_parent(strategy: Strategy, guard: _Guard, error: BaseException) -> None:
    """After spawn or fork, the parent gets the guard's error as itself, and not as a child's traceback."""
    if launchers.is_child_failure(error) and (fatal := guard._for_parent.take_stop()):
        stop.print_no_traceback_for(fatal)
        ending.raise_after_teardown(strategy, DDPGuardError(fatal))
