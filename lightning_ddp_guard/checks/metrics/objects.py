"""Notes what a gather is given that it cannot gather, and whether predictions are left on their ranks."""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Number

import numpy as np
from torch import Tensor

from lightning_ddp_guard.checks.metrics.judges.gathering import GatherArguments, Part, Predicted
from lightning_ddp_guard.checks.metrics.rules import UngatheredObjects
from lightning_ddp_guard.core.events import GatherCalled, Point
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Record
from lightning_ddp_guard.engine.observer import ALL_STAGES, Context, Observer
from lightning_ddp_guard.taps import loaders, stack
from lightning_ddp_guard.taps.fingerprint import combine

CALLS_A_LINE = 3
MAX_LEAVES = 10_000
_MAX_DEPTH = 6
_TEXTS = (str, bytes, os.PathLike)


class GatheredObjects(Observer):
    rules = (UngatheredObjects,)
    no_evidence = "self.all_gather was not called"
    stages = ALL_STAGES
    among = "data"
    concerns = "loop"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._calls: Counter[Line] = Counter()
        self._plain_calls = False
        self.listen(GatherCalled, self._note)

    def _note(self, call: GatherCalled) -> None:
        if (line := stack.calling_line()) is None or self._calls[line] >= CALLS_A_LINE:
            return
        self._calls[line] += 1
        found = defaultdict[str, list[object]](list)
        for kind, value in islice(_ungathered(call.data, 0), MAX_LEAVES):
            found[kind].append(value)
        if parts := {kind: Part(len(values), combine(values)) for kind, values in found.items()}:
            self.meet("gathered-objects", GatherArguments(str(line), line, parts))
        self._plain_calls |= not parts

    def observe(self, point: Point) -> Iterator[Record]:
        if self._plain_calls:
            yield GatherArguments("")
        if point is Point.EVALUATION_END and self.job.stage == "predict" and (trainer := self.job.trainer):
            gathered = any(not line.starts_the_loop for line in self.progress.collective_lines)
            sharded = any(
                getattr(loaders.sampler_of(each), "num_replicas", 1) > 1 or not loaders.is_indexed(each)
                for each in self.job.evaluation_loaders()
            )
            yield Predicted(trainer.returns_predictions and sharded and not gathered)


def _ungathered(value: object, depth: int) -> Iterator[tuple[str, object]]:
    """Each such leaf's kind, and a plain value that tells it from others. None of the user's code runs."""
    if isinstance(value, Tensor | np.ndarray | Number) or value is None or depth > _MAX_DEPTH:
        return
    if isinstance(value, _TEXTS):
        yield "strings", str(value)[:1024]
    elif isinstance(value, Mapping):
        yield from (("dict keys", _plain(key)) for key in value)
        yield from (leaf for item in value.values() for leaf in _ungathered(item, depth + 1))
    elif isinstance(value, list | tuple) or dataclasses.is_dataclass(value):
        items = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        yield from (leaf for item in islice(items, MAX_LEAVES) for leaf in _ungathered(item, depth + 1))
    else:
        members = value if isinstance(value, set | frozenset) else getattr(value, "__dict__", {}).values()
        yield f"{type(value).__name__} objects", sorted(map(_plain, islice(members, MAX_LEAVES)))


def _plain(value: object) -> str:
    return str(value)[:1024] if isinstance(value, (*_TEXTS, Number)) else type(value).__name__
