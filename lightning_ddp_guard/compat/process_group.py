"""The default process group: its store, its progress, and the collectives that pass through it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.compat.patches import Patches

_BROKEN = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out waiting|Socket closed|NCCL (error|comm)|gloo/transport"
)


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def own_connection(store: Any) -> Any:
    """Requests on one connection queue up, so the guard takes its own where torch can make one."""
    return store.clone() if hasattr(store, "clone") else store


def timeout_seconds(device: torch.device) -> float:
    try:
        return float(dist.group.WORLD._get_backend(device).options._timeout.total_seconds())  # type: ignore
    except (AttributeError, RuntimeError):
        return float(default_store().timeout.total_seconds())


def is_broken_connection(error: BaseException) -> bool:
    """Whether this is what an innocent rank gets when another one has gone."""
    return isinstance(error, RuntimeError) and bool(_BROKEN.search(str(error)))


def _dump(name: str, entries: bool) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, name, None)
    return json.loads(dump(entries, True)) if dump else {}


def collective_counts() -> dict[str, tuple[int, int]]:
    """Collectives begun and finished in each group. Empty without Flight Recorder. Touches no device."""
    return {
        f"{backend}:{group}": (
            int(status["last_enqueued_collective"]),
            int(status["last_completed_collective"]),
        )
        for backend, name in (("gloo", "_dump_fr_trace_json"), ("nccl", "_dump_nccl_trace_json"))
        for group, status in _dump(name, entries=False).get("pg_status", {}).items()
    }


def unfinished_collective(counts: dict[str, tuple[int, int]], on_stack: str) -> dict[str, Any] | None:
    """The oldest collective that this rank has not finished. `operation` is empty where it is unknown."""
    for name, (begun, finished) in counts.items():
        if begun > max(finished, 0) and name.startswith("nccl"):
            # Listing NCCL's entries queries CUDA events. The stack tells only if the host has not run ahead.
            operation = on_stack if begun == max(finished, 0) + 1 else ""
            return {"group": f"{name}:{begun}", "operation": operation, "shapes": ""}
    if any(begun > finished for begun, finished in counts.values()):
        for entry in _dump("_dump_fr_trace_json", entries=True).get("entries", []):
            if not entry["retired"]:
                operation = entry["profiling_name"].partition(":")[2]
                same_everywhere = operation in ("all_reduce", "broadcast", "all_gather")
                return {
                    "group": entry["process_group"][0],
                    "operation": "" if entry.get("is_p2p") else operation,
                    "shapes": str(entry["input_sizes"])[:60] if same_everywhere else "",
                }
    return {"group": "", "operation": on_stack, "shapes": ""} if on_stack and not counts else None


@dataclass(frozen=True)
class Collective:
    operation: str
    given: Tensor
    received: list[Tensor]  # from the other ranks


def tap_collectives(patches: Patches, note: Callable[[Collective], None]) -> None:
    """Tell `note` of each gather and all-reduce. The tap is on the group, so no import style escapes it."""

    def gathered(group: Any, outputs: Any, inputs: Any, *_: Any, **__: Any) -> None:
        parts = outputs if isinstance(outputs[0], Tensor) else outputs[0]
        others = [part for rank, part in enumerate(parts) if rank != group.rank()]
        note(Collective("all_gather", inputs if isinstance(inputs, Tensor) else inputs[0], others))

    def gathered_into(group: Any, output: Tensor, given: Tensor, *_: Any, **__: Any) -> None:
        if output.is_contiguous():
            gathered(group, output.detach().view(group.size(), *given.shape).unbind(), given)

    def reduced(group: Any, tensors: Any, *_: Any, **__: Any) -> None:
        note(Collective("all_reduce", tensors if isinstance(tensors, Tensor) else tensors[0], []))

    listeners = {
        "allgather": gathered,
        "_allgather_base": gathered_into,
        "all_gather_single": gathered_into,
        "allreduce": reduced,
    }
    for name, listener in listeners.items():
        if hasattr(dist.ProcessGroup, name):
            patches.set(dist.ProcessGroup, name, _tapped(getattr(dist.ProcessGroup, name), listener))


def _tapped(original: Callable[..., Any], listener: Callable[..., None]) -> Any:
    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = original(group, *args, **kwargs)
        if len(args) >= 2:
            listener(group, *args)
        return work

    return torch.compiler.disable(method)
