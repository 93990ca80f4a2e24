"""How the Trainer's ranks were started."""

import signal
import uuid

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer
from lightning_ddp_guard.taps.patches import private


def runs_in_child(trainer: Trainer) -> bool:
    """Whether the ranks were spawned or forked, so that `on_exception` runs in the parent alone."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def trainer_mark(trainer: Trainer) -> str:
    """The same in every stage of one Trainer: its `state` is what comes back from spawned or forked ranks."""
    return str(vars(trainer.state).setdefault("ddp_guard_mark", uuid.uuid4().hex[:12]))


def is_child_failure(error: BaseException) -> bool:
    return isinstance(error, ProcessRaisedException | ProcessExitedException)


def kill_launched_ranks(trainer: Trainer) -> None:
    if not runs_in_child(trainer) and getattr(trainer.strategy.launcher, "procs", None):
        private(trainer, "strategy.launcher.kill")(getattr(signal, "SIGKILL", signal.SIGTERM))
