"""A loop that calls `set_epoch` says itself where its epochs begin, and may pass over its loader twice in one."""

import ast
from weakref import WeakKeyDictionary

from torch.utils.data import DistributedSampler

from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.taps import loaders, source, stack
from lightning_ddp_guard.taps.tap import Taps


class Reseeding:
    def __init__(self, taps: Taps) -> None:
        self._passes_since: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # by sampler that a loop reseeds
        taps.before(DistributedSampler, "set_epoch", self._note)

    def _note(self, sampler: object, /, *_: object, **__: object) -> None:
        if sampler in self._passes_since or _is_in_a_loop(stack.calling_line()):
            self._passes_since[sampler] = 0

    def continues_an_epoch(self, loader: object) -> bool:
        """Ask once for each pass that trains."""
        sampler = loaders.sampler_of(loader)
        if not isinstance(sampler, DistributedSampler) or sampler not in self._passes_since:
            return False
        self._passes_since[sampler] += 1
        return self._passes_since[sampler] > 1


def _is_in_a_loop(line: Line | None) -> bool:
    function = source.function_at(line)
    loops = (node for node in function.nodes() if isinstance(node, ast.For | ast.While)) if function else ()
    return line is not None and any(source.spans(loop, line.number) for loop in loops)
