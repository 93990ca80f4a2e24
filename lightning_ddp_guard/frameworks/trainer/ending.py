"""What the Trainer does after an exception, and where the guard steps in."""

from collections.abc import Callable
from contextlib import ExitStack

from lightning_ddp_guard.core.finding import DDPGuardError
from lightning_ddp_guard.frameworks.trainer.namespaces import Strategy, Trainer, classes
from lightning_ddp_guard.taps.patches import Call, Patch, private


def is_tuner_exit(error: BaseException) -> bool:
    return type(error).__name__ == "_TunerExitException"


def around_exception_checkpoints(trainer: Trainer, save: bool, then: Callable[[], None]) -> None:
    """For this one exception. They deadlock where one rank alone has raised, so the watchdog must outlive them."""
    always = classes("callbacks.OnExceptionCheckpoint")
    callbacks = private(trainer, "callbacks")
    savers = [c for c in callbacks if isinstance(c, always) or getattr(c, "save_on_exception", False)]
    left, done = len(savers), ExitStack()
    done.callback(then)

    def on_exception(call: Call, /, *args: object) -> None:
        nonlocal left
        try:
            if save:
                call(*args)
            left -= 1
        except BaseException:
            left = 0
            raise
        finally:
            if not left:
                done.close()

    for saver in savers:
        done.callback(Patch.on(saver, "on_exception").add(on_exception))
    if not savers:
        done.close()


def raise_after_teardown(strategy: Strategy, error: DDPGuardError) -> None:
    """Replace the exception in flight, once every `on_exception` has run and the loggers are closed."""

    def teardown(call: Call) -> None:
        take_off()
        call()
        raise error from None

    take_off = Patch.on(strategy, "teardown").add(teardown)
