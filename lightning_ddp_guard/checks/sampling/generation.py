"""Watches whether the steps and hooks of an evaluation draw random numbers, and what they make of them."""

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torchmetrics import Metric

from lightning_ddp_guard.checks.sampling.judges.evaluation import Generated, Stretch
from lightning_ddp_guard.checks.sampling.judges.randomness import Drawn
from lightning_ddp_guard.core import events
from lightning_ddp_guard.engine.observer import Observer
from lightning_ddp_guard.taps import batches, compiler, fingerprint, memory, randomness
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives

STEPS = 2
MAX_VALUES = 4096  # that are read of an output


class Generation:
    """Looks at stretches of the user's code: the hooks at the start and at the end, and the first steps."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._job = observer, observer.job
        self._evaluation, self._stretch = observer.taps.nested(), observer.taps.nested()
        self._open: tuple[str, list[int]] | None = None  # its place, and the generators as it began
        self._output: Tensor | None = None
        self._gathered = False
        self._stretches: list[Stretch] = []
        self._of_metrics: set[int] = set()
        self._compiled = False
        self.in_steps: Drawn = None

    def watch(self, steps: bool) -> None:
        """As an evaluation starts."""
        model, listen, taps = self._job.model, self._observer.listen, self._evaluation
        taps.remove()
        self._stretches, self._compiled = [], compiler.is_compiled(model)
        self._of_metrics = {
            id(part) for module in model.modules() if isinstance(module, Metric) for part in module.modules()
        }
        listen(
            events.EvaluationBatchStarts,
            lambda batch: self._next("step" if steps and batch.number <= STEPS else ""),
            taps,
        )
        listen(events.EvaluationHooksStart, lambda _: self._next("end"), taps)
        self._next("start")

    def _next(self, place: str) -> None:
        if self._open:
            self._close(*self._open)
        if place:
            self._open, self._gathered = (place, randomness.digests(self._job.device)), False
            self._observer.listen(events.EvaluationStepEnds, self._step_ends, self._stretch)
            tap_collectives(self._stretch, self._note_collective)
            if not self._compiled:  # a hook on all modules would make it compile again
                self._stretch.hook(register_module_forward_hook, self._note_output, in_compiled_code=False)

    def _step_ends(self, step: events.EvaluationStepEnds) -> None:
        self._keep(step.outputs)
        self._next("")

    def _note_output(self, module: nn.Module, _: object, output: object) -> None:
        if id(module) not in self._of_metrics and not (isinstance(module, Metric) or self._gathered):
            self._keep(output)

    def _note_collective(self, call: Collective) -> None:
        if call.operation == "all_gather" and not self._gathered:
            self._keep(
                call.given
                if self._output is None and call.given is not None and call.given.is_floating_point()
                else None
            )
            self._gathered = self._output is not None

    def _keep(self, output: object) -> None:
        for leaf in batches.leaves(output).values():
            if type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested and leaf.numel() > 1:
                if not (torch.jit.is_tracing() or leaf.is_meta or memory.is_transformed(leaf)):
                    self._output = memory.thinned(leaf.detach(), MAX_VALUES).clone()
                return

    def _close(self, place: str, before: list[int]) -> None:
        self._stretch.remove()
        output, self._output, self._open = self._output, None, None
        # By the states that it ends with, since the code may seed itself.
        drawn = randomness.drawn_from(randomness.digests(self._job.device), before)
        telling = any(drawn) and output is not None and bool((output != output.flatten()[0]).any())
        made = fingerprint.digests([output])[0] if telling and output is not None else None
        self._stretches.append(Stretch(place, drawn, made, self._gathered))
        self.in_steps = drawn if place == "step" else self.in_steps

    def record(self, ended: bool) -> Generated:
        if ended:
            self._next("")
            self._evaluation.remove()
        return Generated(self._job.phase, list(self._stretches))
