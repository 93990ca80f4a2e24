"""From a gradient that differs to its cause."""

import math

from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.line import location
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.preflight import rules
from lightning_ddp_guard.preflight.compare import activations, advice, gradients, losses
from lightning_ddp_guard.preflight.compare.advice import Advice
from lightning_ddp_guard.preflight.compare.gradients import GradientComparison, factor_text, near
from lightning_ddp_guard.preflight.compare.runs import ComparedRuns

ACCEPTED_BATCHNORM_SIZE = 16


class Diagnosis:
    """Looks at the first step that differs; later ones may differ as its effect."""

    def __init__(self, runs: ComparedRuns) -> None:
        self.runs, self.ranks, self.one_process = runs, runs.ranks, runs.one_process
        self.index, self.comparison = next((i, c) for i, c in runs.comparisons.items() if c.differs)
        # In a fresh model all targets cost about the same, so a wrong weighting may show only later.
        self.differing = [index for index, step in runs.steps_of_same_optimizer(self.index).items() if step.differs]
        self.losses = next(filter(None, map(runs.differing_losses, self.differing)), None)
        self.steps = [record.steps[self.index] for record in self.ranks]
        self.reference = self.one_process.steps[self.index]
        self.job, self.passes = self.ranks[0].job, self.steps[0].passes
        self.tensors = [tensor.name for tensor in self.comparison.worst()]
        self.backward_agrees = not runs.after_backward[self.index].differs
        tolerance = max(1e-4, self.comparison.tolerance)
        self.terms = losses.terms([step.passes for step in self.steps], self.reference.passes, tolerance)
        self.layer_difference = None if self.backward_agrees else self._first_layer()

    def _first_layer(self) -> activations.LayerDifference | None:
        on_ranks, reordered = [step.activations for step in self.steps], self.one_process.reordered
        if len(self.ranks[0].peers) > 1:  # each has a slice of the layers' outputs
            return activations.first_local_batchnorm(on_ranks[0]) if len(on_ranks) > 1 else None
        if reordered and (batchnorm := activations.first_local_batchnorm(on_ranks[0])):
            return batchnorm
        limit, sizes = max(1e-3, 2 * self.comparison.tolerance), self.runs.batch_sizes(self.index)
        return activations.first_difference(on_ranks, self.reference.activations, limit, sizes, reordered)

    @property
    def is_batchnorm(self) -> bool:
        return self.layer_difference is not None and self.layer_difference.kind == "batchnorm"

    @property
    def layers_agree(self) -> bool:
        return self.layer_difference is None or self.layer_difference.kind == "loss"

    @property
    def has_other_signs(self) -> bool:
        """Whether anything but the gradient differs."""
        signs = (self.layer_difference, self.losses, self.backward_agrees)
        return bool(any(signs) or self._unreduced() or self._uneven_targets() or self._buffer())

    @property
    def is_exact(self) -> bool:
        """Whether the cause rests on a relation that samples with the wrong random draws could not show."""
        return (
            self.is_batchnorm
            or any(c() for c in (self._unreduced, self._scale, self._later_change))
            or bool(self.terms and self._uneven_targets())
        )

    @property
    def divides_by_a_constant_batch(self) -> bool:
        """One process would be given a larger constant, with its larger batch."""
        sizes = self.runs.batch_sizes(self.index)
        sums = [term.alone[0].slope for term in self.terms if term.is_a_plain_sum]
        if not (sizes and sums and sizes[0] > 1):
            return False
        return all(near(slope * sizes[0], 1) for slope in sums) and bool(self._scale())

    def finding(self) -> Finding:
        if self.is_batchnorm and (found := self._layer()):
            return found
        causes = (self._unreduced, self._scale, self._later_change, self._uneven_targets, self._buffer, self._layer)
        return next(filter(None, (cause() for cause in causes)), None) or self._coupled_loss() or self._unknown()

    def _say(
        self,
        rule: type[Rule],
        subject: str,
        message: str,
        what_to_do: Advice,
        severity: Severity = "error",
        consequence: str = "",
    ) -> Finding:
        error = self.comparison.error
        size = f"is off by {error * 100:.3g}%" if math.isfinite(error) else "is not comparable in size"
        share = f"{len(self.tensors):,} of {plural(len(self.comparison.tensors), 'tensor')}"
        return rule.finding(
            severity,
            subject,
            self.job.words.of_the_averaging(f"{message} {what_to_do.seen}".strip()),
            fix=self.job.words.of_the_averaging(self.job.words.in_the_group(what_to_do.fix)),
            stage="parity",
            step=len({step.batch for step in self.one_process.steps[: self.index + 1]}) - 1,
            consequence=consequence or f"The gradient {size}, in {share}.",
            location=location(what_to_do.line, self.job.training_step),
        )

    def _unreduced(self) -> Finding | None:
        names = [name for name in self.tensors if len({step.given.get(name) for step in self.steps}) > 1]
        if not names:
            return None
        were_averaged = len({step.gradients.get(names[0]) for step in self.steps}) == 1
        return self._say(
            rules.GradientMismatch,
            names[0],
            f"The ranks step with different gradients for {first_few(names)}.",
            advice.for_unreduced(names[0], self.job, self.passes, were_averaged),
        )

    def _constant_factor(self, comparisons: dict[int, GradientComparison]) -> float | None:
        factor, *others = (comparisons[i].constant_factor() if comparisons[i].differs else None for i in self.differing)
        return factor if factor and all(other and near(other, factor) for other in others) else None

    def _scale(self) -> Finding | None:
        # Clipping bends a factor, so it is looked for ahead of that first.
        both = (self.runs.after_backward, self.runs.comparisons)
        comparisons, factor = next(((c, f) for c in both if (f := self._constant_factor(c))), (None, None))
        if comparisons is None or factor is None:
            return None
        if self.backward_agrees:
            what_to_do = advice.for_a_later_change(self.job, self.passes)
        else:
            on_the_way_back = advice.for_an_equal_loss(self.job, self.passes) if self._loss_is_equal else None
            what_to_do = on_the_way_back or advice.for_a_factor(factor, self.job, self.passes, self.terms)
        whole = not comparisons[self.index].outliers(factor)
        names = [tensor.name for tensor in comparisons[self.index].worst()]
        part = "" if whole else f" for {first_few(names)}"
        return self._say(
            rules.GradientScale,
            "loss" if whole else names[0],
            f"The ranks' gradients{part} are those of one process times {factor_text(factor, len(self.ranks))}.",
            what_to_do,
            consequence="The size of each update depends on the number of ranks.",
        )

    @property
    def _loss_is_equal(self) -> bool:
        return self.losses is None and bool(self.reference.passes.losses)

    def _later_change(self) -> Finding | None:
        if not self.backward_agrees:
            return None
        message = f"The ranks' gradients for {first_few(self.tensors)} are not those of one process."
        return self._say(
            rules.GradientMismatch, self.tensors[0], message, advice.for_a_later_change(self.job, self.passes)
        )

    def _uneven_targets(self) -> Finding | None:
        """Totals that add up prove that no layer matters, whatever it makes of padding."""
        if any(term.couples_samples for term in self.terms):
            return None
        for term in self.terms:
            if counts := term.uneven_counts():
                shares = ", ".join(f"{count / (sum(counts) or 1):.1%}" for count in counts[:8])
                return self._say(
                    rules.BatchCoupledLoss,
                    self._loss_name,
                    f"Each rank averages its loss over its own targets, and they are uneven: the ranks have {shares}"
                    " of them. DDP weighs all ranks alike, so a target counts for more where there are few.",
                    advice.for_uneven_targets(term, max(self.ranks[0].accumulation) > 1),
                )
        return None

    def _buffer(self) -> Finding | None:
        for tensor in gradients.distances(self.runs.store, self.reference.buffers, self.steps[0].buffers):
            if tensor.size > 1 and tensor.squared_distance() > self.comparison.tolerance**2 * tensor.reference:
                return self._say(
                    rules.GradientMismatch,
                    tensor.name,
                    "The gradients agreed until this buffer, equal at the start, came to differ from one"
                    " process's. It seems to be updated from one rank's samples only.",
                    advice.for_a_buffer(tensor.name, self.job, self.passes),
                )
        return None

    def _layer(self) -> Finding | None:
        if (found := self.layer_difference) is None or found.kind == "loss":
            return None
        gap = "" if math.isnan(found.gap) else f" A sample of rank {found.rank} is off by {found.gap * 100:.3g}% here."
        severity: Severity = "error"
        if self.job.asks_for_sync_batchnorm and found.module in self.job.batchnorms_with_own_forward:
            message = f"sync_batchnorm=True replaced this layer and dropped its forward.{gap}"
            what_to_do = advice.for_batchnorm(found, self.job)
        elif found.kind == "batchnorm":
            message = f"BatchNorm takes its statistics from a rank's own {found.rows} samples.{gap}"
            what_to_do = advice.for_batchnorm(found, self.job)
            if found.rows >= ACCEPTED_BATCHNORM_SIZE:
                message += f" With {ACCEPTED_BATCHNORM_SIZE} samples a rank or more this is commonly accepted."
                severity = "warning"
        else:
            what = "The input that the step gives this module" if found.kind else "This module's output"
            message = f"{what} for a sample depends on the rest of the rank's batch.{gap}"
            what_to_do = advice.for_a_layer(found, self.passes)
        return self._say(rules.BatchCoupledLayer, found.module, message, what_to_do, severity)

    @property
    def _loss_name(self) -> str:
        found = self.layer_difference
        return found.module if found and found.kind == "loss" else "loss"

    def _coupled_loss(self) -> Finding | None:
        coupling = next((term for term in self.terms if term.couples_samples), None)
        if self.losses is None or (self.terms and not coupling and self.passes.later_collectives):
            return None  # where the job rescales its gradients, the value of its loss need not be one process's
        on_ranks, alone = self.losses
        count = len(self.ranks) * max(1, len(self.ranks[0].peers))
        unseen = self.one_process.reordered or len(self.ranks[0].peers) > 1
        layers = "" if unseen else "The layers agree, but the loss depends on the batch: "
        return self._say(
            rules.BatchCoupledLoss,
            self._loss_name,
            f"{layers}{count} ranks average {on_ranks:.6g} where one process gets {alone:.6g}.",
            advice.for_a_coupled_loss(coupling, self.passes),
        )

    def _unknown(self) -> Finding:
        equal = "The loss is equal, but the" if self._loss_is_equal else "The"
        fix = "look for a tensor hook, an autograd Function or the like that changes a gradient by a rank's own values"
        return self._say(
            rules.GradientMismatch,
            self.tensors[0],
            f"{equal} gradient of {first_few(self.tensors)} differs from one process's.",
            advice.for_an_equal_loss(self.job, self.passes) or Advice(fix, self.job.edits_gradients),
        )
