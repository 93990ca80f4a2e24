"""`DDPGuardStrategy` and the names that it is registered under."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard import callbacks  # by module: its own import of Lightning may be what led here
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.frameworks.trainer import legacy, namespaces
from lightning_ddp_guard.frameworks.trainer.driver import add_last_state

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base, DDPStrategy = object, namespaces.NAMESPACES[0].strategies.DDPStrategy


class _Guarded(_Base):
    """The part that both namespaces' strategies share. Each Trainer rejects the other's base class."""

    def __init__(
        self,
        *args: Any,
        fail_on: str | None = None,
        ignore: str | list[str] | None = None,
        fix: bool | int | str | list[str] | None = None,
        report_dir: str | Path | None = None,
        every_n_steps: int | float | None = None,
        hang_timeout: float | None = None,
        on_hang: str | None = None,
        **kwargs: Any,
    ) -> None:
        """An option that is not given comes from its variable, or pyproject.toml. Other arguments are `DDPStrategy`'s.

        Args:
            fail_on: The least severity that stops the job: "error" (the default), "warning" or "never".
            ignore: Rule ids to leave out, or "rule:glob" to leave out some subjects.
            fix: True for every safe repair, or rule ids. Off by default.
            report_dir: Where the report goes. By default, ddp_guard/ in the run's log folder.
            every_n_steps: Batches between audits. By default 100, or more where audits prove costly.
            hang_timeout: Seconds without progress before a hang is diagnosed. By default 120.
            on_hang: What to do about a stalled rank: "report" (the default) or "abort".
        """
        self._guard = callbacks.DDPGuard(
            fail_on=fail_on,
            ignore=ignore,
            fix=fix,
            report_dir=report_dir,
            every_n_steps=every_n_steps,
            hang_timeout=hang_timeout,
            on_hang=on_hang,
        )
        namespaces.check_ddp_arguments(type(self), kwargs)
        super().__init__(*args, **kwargs)

    @property
    def findings(self) -> list[Finding]:
        """All that the guard has found under this Trainer, also in the parent of spawned ranks."""
        return self._guard.findings

    def setup_environment(self) -> None:
        super().setup_environment()
        if trainer := legacy.trainer_of(self.lightning_module):
            callbacks.start(trainer)

    def save_checkpoint(self, checkpoint: dict[str, object], *args: Any, **kwargs: Any) -> None:
        add_last_state(legacy.trainer_of(self.lightning_module), checkpoint)
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        callbacks.reraise_in_parent(self, self._guard, exception)


class DDPGuardStrategy(_Guarded, DDPStrategy):
    """`DDPStrategy` with every check on, for `lightning.pytorch`."""


def register(strategy: type, namespace: ModuleType) -> None:
    """Give each of Lightning's `ddp...` names a `ddp_guard...` twin."""
    registry = namespace.strategies.StrategyRegistry
    launchers = {"": "popen", "_spawn": "spawn", "_fork": "fork", "_notebook": "fork"}
    for launcher, method in launchers.items():
        if method != "popen" and not namespaces.takes_argument(strategy, "start_method"):
            continue  # Lightning 1.9 spawns with a class of its own
        arguments: dict[str, object] = {} if method == "popen" else {"start_method": method}
        for unused in (None, True, False):
            suffix = "" if unused is None else f"_find_unused_parameters_{str(unused).lower()}"
            extra = {} if unused is None else {"find_unused_parameters": unused}
            name = f"ddp_guard{launcher}{suffix}"
            registry.register(name, strategy, description="DDP with the guard", override=True, **arguments, **extra)


register(DDPGuardStrategy, namespaces.NAMESPACES[0])
if len(namespaces.NAMESPACES) > 1:
    import_module("lightning_ddp_guard.pytorch_lightning")  # which registers its own
