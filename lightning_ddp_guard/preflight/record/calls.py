"""The collectives that the job's own code asks for, and how it logs."""

import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Literal

from torchmetrics import Metric

from lightning_ddp_guard.frameworks.trainer.namespaces import LightningModule, Trainer, namespace_of
from lightning_ddp_guard.preflight.record.observations import CollectiveCall, LogCall
from lightning_ddp_guard.preflight.record.places import frames_in_fit, line_in_fit
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives
from lightning_ddp_guard.taps.tap import Taps

_BLOCKS = "lightning_ddp_guard.blocks"
_FOR_THEIR_OWN_USE = (
    "torchmetrics",
    "logger_connector",
    f"{_BLOCKS}.batchnorm",
    "torch.nn.modules._functions",
    ".fsdp.",
    "torch.distributed.tensor",
)


def watch_collectives(taps: Taps, note: Callable[[CollectiveCall], None]) -> None:
    def called(collective: Collective) -> None:
        if collective.operation not in ("all_gather", "all_reduce") or (given := collective.given) is None:
            return
        modules = [frame.module for frame in frames_in_fit()]
        if any(part in module for module in modules for part in _FOR_THEIR_OWN_USE):
            return
        if line := line_in_fit():
            route = _route(modules)
            note(CollectiveCall(collective.operation, line, route, given.is_floating_point(), given.requires_grad))

    tap_collectives(taps, called)


def _route(modules: list[str]) -> Literal["block", "function", "plain"]:
    if any(module.startswith(_BLOCKS) for module in modules):
        return "block"
    # Lightning's all_gather goes through a Function even where it keeps no gradient.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "all_gather")
    keeps_gradient = all(frame.f_locals.get("sync_grads", True) for frame in frames)
    return "function" if keeps_gradient and "torch.autograd.function" in modules else "plain"


def watch_logging(taps: Taps, trainer: Trainer, calls: dict[str, LogCall]) -> None:
    owner = namespace_of(trainer).LightningModule
    signature = inspect.signature(owner.log)

    def logged(module: LightningModule, *args: object, **kwargs: object) -> None:
        if not trainer.validating:
            return
        given = signature.bind(module, *args, **kwargs).arguments
        value, reduction = given["value"], given.get("reduce_fx")
        calls[given["name"]] = LogCall(
            line_in_fit(),
            synced=value.sync_on_compute if isinstance(value, Metric) else bool(given.get("sync_dist")),
            rank_zero_only=bool(given.get("rank_zero_only")),
            own_group=given.get("sync_dist_group") is not None,
            sums=str(getattr(reduction, "__name__", reduction)).lower() == "sum",
            is_object=isinstance(value, Metric),
        )

    taps.after(owner, "log", logged)
