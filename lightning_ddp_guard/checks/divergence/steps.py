"""Notes the gradients of optimizer steps, and how each step came by them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_ddp_guard.checks.divergence.judges.routes import Route
from lightning_ddp_guard.checks.divergence.tensors import Inventory
from lightning_ddp_guard.core.events import BackwardStarts, WatchedBatchStarts
from lightning_ddp_guard.core.job import Backward, uses_manual_optimization
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import Observer
from lightning_ddp_guard.taps import ddp, fingerprint, meshes, source, stack

MAX_STEPS = 16  # of one tensor, between two audits


class Steps:
    """Those of watched batches; and of those that follow no synced backward pass, the 1st, 2nd, 4th and so on."""

    def __init__(self, observer: Observer, inventory: Inventory, is_compared: Callable[[Tensor], bool]) -> None:
        self._is_compared, self.trained = is_compared, set[str]()  # the names that have had a gradient
        self._observer, self._job, self._inventory = observer, observer.job, inventory
        self._passes, self._last_was_synced = 0, False
        self._passes_at: dict[int, int] = {}  # by an optimizer's id, as of its latest step
        self._strays = 0
        self._noted: dict[str, list[tuple[int, Backward, Line | None]]] = defaultdict(list)
        self._audited = dict(self._noted)
        observer.listen(BackwardStarts, self._backward_starts)
        observer.listen(WatchedBatchStarts, self._watch)
        # After the step, because until then the user may still average gradients by hand.
        observer.taps.hook(register_optimizer_step_post_hook, self._any_step, in_compiled_code=False)

    def _backward_starts(self, backward: BackwardStarts) -> None:
        self._passes, self._last_was_synced = self._passes + 1, backward.synced

    def _watch(self, _: WatchedBatchStarts) -> None:
        self._inventory.forget_names()
        self._observer.batch_taps.hook(register_optimizer_step_post_hook, lambda stepped, *_: self._note(stepped))

    def _backward_before(self, optimizer: Optimizer) -> Backward:
        if known := self._job.backward_before(optimizer):
            return known
        if self._passes_at.get(id(optimizer), 0) == self._passes:
            return "unseen"
        return "synced" if self._last_was_synced else "unsynced"

    def _any_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._observer.progress.watching:
            return
        if self._backward_before(optimizer) != "synced":
            self._strays += 1
            if self._strays.bit_count() == 1:
                self._note(optimizer)
        self._passes_at[id(optimizer)] = self._passes

    def _note(self, optimizer: Optimizer) -> None:
        backward, line = self._backward_before(optimizer), stack.calling_line()
        self._passes_at[id(optimizer)] = self._passes
        stepped = {name: t for name, t in self._inventory.stepped_by(optimizer).items() if self._is_compared(t)}
        used = {name: t.grad for name, t in stepped.items() if t.grad is not None and not meshes.is_partial(t.grad)}
        self.trained.update(used)
        for name, digest in zip(used, fingerprint.digests(list(used.values()))):
            if len(self._noted[name]) < MAX_STEPS:
                self._noted[name].append((digest, backward, line))

    def close(self) -> bool:
        """At an audit. Whether any step was noted since the last one."""
        self._audited, self._noted = self._noted, defaultdict(list)
        return bool(self._audited)

    def gradients(self, name: str) -> list[int]:
        return [digest for digest, _, _ in self._audited.get(name, ())]

    def routes(self, names: Iterable[str]) -> dict[str, list[Route]]:
        """One for each of their `gradients`. This reads the user's source, so it is asked once weights differ."""
        job, static = self._job, bool(getattr(self._job.ddp, "static_graph", False))
        code = (method for owner in (job.model, *job.helpers) for method in source.methods(owner))
        changed_at = source.first(code, lambda node: source.writes(node, "grad"))
        manual, hooked = uses_manual_optimization(job), ddp.has_comm_hook(job.ddp)

        @functools.cache
        def route(backward: Backward, step: Line | None) -> Route:
            return Route(backward, manual, static, hooked, changed_at, _backward_ahead_of(step))

        return {name: [route(backward, line) for _, backward, line in self._audited.get(name, ())] for name in names}


def _backward_ahead_of(step: Line | None) -> Line | None:
    if step is None or step.starts_the_loop or (function := source.function_at(step)) is None:
        return None
    passes = [call for call in function.calls("backward", "manual_backward") if call.lineno <= step.number]
    return function.line(passes[-1]) if passes else step
