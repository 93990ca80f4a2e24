"""Puts a new default process group under the guard."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch.distributed as dist

from lightning_ddp_guard.checks import defaults
from lightning_ddp_guard.checks.families import FAMILIES
from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core import options
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.engine.plan import Plan
from lightning_ddp_guard.engine.roster import failure_from
from lightning_ddp_guard.frameworks.loop.callers import TRAINER, is_called_from
from lightning_ddp_guard.frameworks.loop.session import Session
from lightning_ddp_guard.report import terminal

Asked = Callable[[], tuple[Mapping[str, object], Reference | None]]  # the script may call `watch` again
_BACKENDS_WITHOUT_A_STORE = ("mpi", "xla", "fake")


def guard_the_group(asked: Asked) -> Session | None:
    if is_called_from(*TRAINER):  # a Trainer has a driver of its own
        return None
    if (backend := str(dist.get_backend()).lower()) in _BACKENDS_WITHOUT_A_STORE:
        _say(f"warning: the {backend} backend has no store over which the ranks could compare, so nothing is checked.")
        return None
    if options.resolve(asked()[0]).fix:
        _say("warning: repairs need a Lightning Trainer, so none is made. Faults are reported as usual.")
    try:
        return Session(lambda: _plan(*asked()))
    except Exception as error:
        _say(f"warning: the guard cannot start ({failure_from(error, dist.get_rank())[1]}). The job goes on.")
        return None


def _plan(given: Mapping[str, object], reference: Reference | None) -> Plan:
    chosen = replace(options.resolve(given), fix=())
    own = defaults.by_family(reference)
    return Plan(chosen, {name: (family, Settings(chosen, own.get(name))) for name, family in FAMILIES.items()})


def _say(message: str) -> None:
    if dist.get_rank() == 0:
        terminal.show(terminal.remark(message))
