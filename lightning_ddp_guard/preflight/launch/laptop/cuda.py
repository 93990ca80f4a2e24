"""`torch.cuda` as a script for GPUs expects it. Libraries get the truth, and so take their own paths for the CPU."""

import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from lightning_ddp_guard.preflight.launch.laptop.aliases import Function
from lightning_ddp_guard.taps import stack

_MEMORY = 80 << 30
_CARD = SimpleNamespace(name="GPU (stand-in)", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108)
_DO_NOTHING = {"init", "set_device_index", "set_device_idx", "synchronize", "empty_cache", "ipc_collect"}
_DO_NOTHING |= {"set_stream", "set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all"}
_DO_NOTHING |= {"reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"}
_ZERO = {"memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "memory_cached"}
_ZERO |= {"max_memory_cached", "utilization"}


def _nothing(*_: object, **__: object) -> None: ...


class _Event:
    def __init__(self, *_: object, **__: object) -> None:
        self.record()

    def record(self, *_: object, **__: object) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._time - self._time)

    def query(self, *_: object, **__: object) -> bool:
        return True

    wait = synchronize = query


class _Stream(nullcontext[None]):
    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def record_event(self, *_: object, **__: object) -> _Event:
        return _Event()

    wait_stream = wait_event = synchronize = query = record_event


class Cuda:
    def __init__(self, rank: int, ranks: int, own_package: str) -> None:
        self._rank, self._ranks, self._own_package = rank, ranks, own_package
        self.was_counted = False  # the script asked how many GPUs there are

    def _count(self) -> int:
        self.was_counted = True
        return self._ranks

    def _answers(self) -> dict[str, Callable[[], object]]:
        answers: dict[str, Callable[[], object]] = {
            "device_count": self._count,
            "current_accelerator": lambda: torch.device("cuda"),
            "get_device_name": lambda: _CARD.name,
            "get_device_properties": lambda: _CARD,
            "get_device_capability": lambda: (_CARD.major, _CARD.minor),
            "mem_get_info": lambda: (_MEMORY, _MEMORY),
            "memory_stats": lambda: defaultdict(int),
            "memory_summary": str,
            "get_rng_state": torch.get_rng_state,
            "get_rng_state_all": lambda: [torch.get_rng_state()],
            "Event": _Event,
        }
        answers |= dict.fromkeys(("is_available", "is_bf16_supported", "is_initialized"), lambda: True)
        answers |= {"current_device_index": lambda: self._rank}
        answers |= dict.fromkeys(("Stream", "current_stream", "default_stream", "stream", "device"), _Stream)
        return answers | dict.fromkeys(_DO_NOTHING, _nothing) | dict.fromkeys(_ZERO, int)

    def _is_the_scripts(self, depth: int) -> bool:
        caller = sys._getframe(depth + 1)
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        return package == self._own_package or stack.is_outside_libraries(package, caller.f_code.co_filename)

    def _for_the_script(self, real: Function, answer: Callable[[], object]) -> Function:
        def either(*args: object, **kwargs: object) -> object:
            return answer() if self._is_the_scripts(1) else real(*args, **kwargs)

        if not isinstance(real, type):
            return functools.update_wrapper(either, real)

        def new(cls: type, *args: object, **kwargs: object) -> object:
            return answer() if self._is_the_scripts(1) else real(*args, **kwargs)

        return type(real)(real.__name__, (real,), {"__new__": new})  # annotations and isinstance need a class

    def _patch(self, module: ModuleType | None, answers: dict[str, Callable[[], object]]) -> None:
        for name in answers.keys() & set(dir(module)):
            setattr(module, name, self._for_the_script(getattr(module, name), answers[name]))

    def install(self, stands_in: bool) -> None:
        """On real GPUs, a script that counts them finds one for each rank of this run."""
        if not stands_in:
            self._patch(torch.cuda, {"device_count": self._count})
            return
        self._patch(torch.cuda, self._answers())
        # A library that calls these without asking first, as `LightningModule.cuda` does, acts for the script.
        vars(torch.cuda).update(current_device=lambda: self._rank, set_device=_nothing, synchronize=_nothing)
        self._patch(getattr(torch, "accelerator", None), self._answers())
        self._patch(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark", "range"), _Stream))
        self._patch(dist, {"is_nccl_available": lambda: True})
        for name in (name for name in dir(torch.cuda) if name.endswith("Tensor") and hasattr(torch, name)):
            setattr(torch.cuda, name, getattr(torch, name))
