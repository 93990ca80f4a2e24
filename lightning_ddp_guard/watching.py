"""`watch()`: the door for loops that are no Trainer's. Until a process group is made, it imports nothing heavy."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from wrapt import register_post_import_hook, wrap_function_wrapper

from lightning_ddp_guard.checks import catalog, defaults  # noqa: F401  (the options name rules)
from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core import config, options

if TYPE_CHECKING:
    from lightning_ddp_guard.frameworks.loop.session import Session


@dataclass
class Request:
    """What `watch` was given. A process that multiprocessing starts gets it too."""

    given: dict[str, object] = field(default_factory=dict)
    reference: Reference | None = None

    def __reduce__(self) -> tuple[Callable[..., "Request"], tuple[object, ...]]:
        return turn_on, (self.given, self.reference)


request: Request | None = None
session: "Session | None" = None


def watch(
    *,
    fail_on: str | None = None,
    ignore: str | list[str] | None = None,
    fix: bool | int | str | list[str] | None = None,
    report_dir: str | Path | None = None,
    every_n_steps: int | float | None = None,
    hang_timeout: float | None = None,
    on_hang: str | None = None,
    reference_lr: float | list[float] | None = None,
    reference_batch_size: int | None = None,
) -> None:
    """Guard this script's training, in plain DDP, Fabric, Accelerate, transformers or a Lightning Trainer.

    Call it on every rank, before the model is wrapped. An option that is not given comes from its variable, such as
    `DDP_GUARD_FAIL_ON`, or else from `[tool.ddp-guard]` in pyproject.toml.

    Args:
        fail_on: The least severity that stops the job: "error" (the default), "warning" or "never".
        ignore: Rule ids to leave out, or "rule:glob" to leave out some subjects.
        fix: True for every safe repair, or rule ids. Repairs are made under a Lightning Trainer only.
        report_dir: Where the report goes. By default, ddp_guard/ in the working folder.
        every_n_steps: Batches between audits. By default 100, or more where audits prove costly.
        hang_timeout: Seconds without progress before a hang is diagnosed. By default 120.
        on_hang: What to do about a stalled rank: "report" (the default) or "abort".
        reference_lr: The peak learning rate that worked, or one for each optimizer.
        reference_batch_size: The global batch that it worked at.
    """
    given = options.parse_given(
        fail_on=fail_on,
        ignore=ignore,
        fix=fix,
        report_dir=report_dir,
        every_n_steps=every_n_steps,
        hang_timeout=hang_timeout,
        on_hang=on_hang,
    )
    if not options.switched_off():
        defaults.by_family(reference := defaults.reference(reference_lr, reference_batch_size))  # a typo fails here
        turn_on(given, reference)


def turn_on(given: Mapping[str, object], reference: Reference | None) -> Request:
    global request
    if first := request is None:
        request = Request()
    assert request is not None
    request.given.update(given)
    request.reference = reference or request.reference
    vars(multiprocessing.current_process())["_config"]["ddp_guard"] = request  # each new process copies this
    if first:
        register_post_import_hook(_follow_groups, "torch.distributed.distributed_c10d")
    return request


def _follow_groups(c10d: ModuleType) -> None:
    """The seam lies inside `init_process_group`, which a script may have imported by name."""

    def sets_default(call: Callable[..., None], _: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        call(*args, **kwargs)
        if c10d.is_initialized():
            _guard_the_group()

    wrap_function_wrapper(c10d, "_update_default_pg", sets_default)
    if c10d.is_initialized():
        _guard_the_group()


def _guard_the_group() -> None:
    global session
    from lightning_ddp_guard.frameworks.loop import start

    if (session := start.guard_the_group(current_request)) is not None:
        _tell_the_command()


def current_request() -> tuple[dict[str, object], Reference | None]:
    return (request.given, request.reference) if request else ({}, None)


def leave_it_to_the_trainer() -> None:
    """A Trainer's own driver is starting, perhaps on a group that the script made."""
    if session is not None:
        session.close(writes=False)
    _tell_the_command()


def _tell_the_command() -> None:
    if marker := os.environ.get(config.MARKER_VARIABLE):
        with suppress(OSError):
            os.truncate(marker, 1)
