"""Changing a number that the running script keeps under a telling name, such as its world size or its batch size."""

import ctypes
import re
import sys
import traceback
from collections.abc import Iterable, MutableMapping

from torch import Tensor, nn

from lightning_ddp_guard.taps import stack

WORLD_SIZE = re.compile(r"world|gpus|procs|processes|num_?(devices|replicas|tasks|gpu)|n_?gpu|^size$", re.IGNORECASE)
MESH_SIZE = re.compile(
    r"^(n|num)?_?([tdmc]p|fsdp|(tensor|data|model|context)_?parallel(ism)?|shards?|replicas?|replicate)"
    r"(_?(shard|replicate))?(_?(size|degree|world_size))?$",
    re.IGNORECASE,
)
BATCH_SIZE = re.compile(r"batch_?size|(^|_)(batch|bs|bsz)$|^B$", re.IGNORECASE)
_MAX_DEPTH = 3
_MAX_ENTRIES = 1000


def rewrite(names: re.Pattern[str], old: int, new: int, owners: Iterable[object] = ()) -> None:
    """In the script's own frames and their modules, in `owners`, and in the settings that any of those hold."""
    seen: set[int] = set()

    def visit(owner: object, depth: int) -> None:
        entries = owner if isinstance(owner, MutableMapping) else getattr(owner, "__dict__", None)
        if not isinstance(entries, MutableMapping) or id(owner) in seen or len(entries) > _MAX_ENTRIES:
            return
        seen.add(id(owner))
        for name in list(entries):
            try:
                value = entries[name]
            except Exception:  # a config library's missing entry
                continue
            if type(value) is int and value == old and names.search(str(name)):
                entries[name] = new
            elif depth < _MAX_DEPTH and _may_hold_settings(value) and not str(name).startswith("__"):
                visit(value, depth + 1)

    for owner in owners:
        visit(owner, 0)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if stack.is_outside_libraries(frame.f_globals.get("__name__"), frame.f_code.co_filename):
            visit(frame.f_globals, 0)
            visit(frame.f_locals, 0)
            if sys.version_info < (3, 13):  # from then on, f_locals writes through
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _may_hold_settings(value: object) -> bool:
    """torch's loaders and samplers keep what they were made with."""
    is_torchs = type(value).__module__.startswith(("torch.", "accelerate.")) or isinstance(value, Tensor | nn.Module)
    return not (is_torchs or callable(value) or isinstance(value, type(sys)))
