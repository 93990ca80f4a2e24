"""From a gradient that differs to its cause, and the fix."""

import math

from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.rule import Rule
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.preflight import rules
from lightning_ddp_guard.preflight.compare import activations, gradients
from lightning_ddp_guard.preflight.compare.gradients import factor_text, near
from lightning_ddp_guard.preflight.compare.runs import ComparedRuns

ACCEPTED_BATCHNORM_SIZE = 16
_GATHER = "lightning_ddp_guard.gather"


class Diagnosis:
    """Looks at the first step that differs; later ones may differ as its effect."""

    def __init__(self, runs: ComparedRuns) -> None:
        self.runs, self.ranks, self.one_process = runs, runs.ranks, runs.one_process
        self.index, self.comparison = next((i, c) for i, c in runs.comparisons.items() if c.differs)
        # In a fresh model all targets cost about the same, so a wrong weighting may show only later.
        differing = [index for index, step in runs.steps_of_same_optimizer(self.index).items() if step.differs]
        self.losses = next(filter(None, map(runs.differing_losses, differing)), None)
        self.steps = [record.steps[self.index] for record in self.ranks]
        self.reference = self.one_process.steps[self.index]
        self.tensors = [tensor.name for tensor in self.comparison.worst()]
        if self.one_process.reordered:
            self.layer_difference = activations.first_local_batchnorm(self.steps[0].activations)
        else:
            limit = max(1e-3, 2 * self.comparison.tolerance)
            self.layer_difference = activations.first_difference(
                self.steps[0].activations, self.reference.activations, limit
            )

    @property
    def is_batchnorm(self) -> bool:
        return self.layer_difference is not None and self.layer_difference.kind == "batchnorm"

    @property
    def layers_agree(self) -> bool:
        return self.layer_difference is None or self.layer_difference.kind == "loss"

    @property
    def has_other_signs(self) -> bool:
        """Whether anything but the gradient differs."""
        return bool(self.layer_difference or self.losses or self._unreduced() or self._buffer())

    def finding(self) -> Finding:
        if self.is_batchnorm and (found := self._layer()):
            return found
        return self._unreduced() or self._scale() or self._buffer() or self._layer() or self._loss_or_unknown()

    def _say(
        self,
        rule: type[Rule],
        subject: str,
        message: str,
        fix: str,
        severity: Severity = "error",
        consequence: str = "",
    ) -> Finding:
        error = self.comparison.error
        size = f"is off by {error * 100:.3g}%" if math.isfinite(error) else "is not comparable in size"
        share = f"{len(self.tensors):,} of {plural(len(self.comparison.tensors), 'tensor')}"
        consequence = consequence or f"The gradient {size}, in {share}."
        step = len({step.batch for step in self.one_process.steps[: self.index + 1]}) - 1
        return rule.finding(severity, subject, message, fix=fix, stage="parity", step=step, consequence=consequence)

    def _unreduced(self) -> Finding | None:
        names = [name for name in self.tensors if len({step.gradients.get(name) for step in self.steps}) > 1]
        if not names:
            return None
        return self._say(
            rules.GradientMismatch,
            names[0],
            f"The ranks step with different gradients for {first_few(names)}: DDP did not average them.",
            "create and unfreeze parameters before DDP wraps the model; in manual optimization call"
            " self.manual_backward, and sync the last backward pass before a step",
        )

    def _scale(self) -> Finding | None:
        alike = self.runs.steps_of_same_optimizer(self.index).values()
        factors = [comparison.constant_factor() for comparison in alike if comparison.differs]
        factor, ranks = factors[0], len(self.ranks)
        if factor is None or not all(other and near(other, factor) for other in factors):
            return None
        if self.losses is None and self.reference.losses and factor < 1:
            fix = f"the loss is equal, so a gather drops the other ranks' gradient: use {_GATHER}(x)"
        elif near(factor, 1 / ranks):
            fix = 'DDP averages over ranks: use a mean (reduction="mean"), and do not divide by the world size'
        else:
            fix = "DDP already averages over ranks: leave the world size out of the loss and the gradients"
        whole = not self.comparison.outliers(factor)
        part = "" if whole else f" for {first_few(self.tensors)}"
        return self._say(
            rules.GradientScale,
            "loss" if whole else self.tensors[0],
            f"The ranks' gradient{part} is that of one process times {factor_text(factor, ranks)}.",
            fix,
            consequence="The size of each update depends on the number of ranks.",
        )

    def _buffer(self) -> Finding | None:
        for tensor in gradients.distances(self.runs.store, self.reference.buffers, self.steps[0].buffers):
            if tensor.size > 1 and tensor.squared_distance() > self.comparison.tolerance**2 * tensor.reference:
                return self._say(
                    rules.GradientMismatch,
                    tensor.name,
                    "The gradients agreed until this buffer, equal at the start, came to differ from one"
                    " process's. It seems to be updated from one rank's samples only.",
                    f"update it from {_GATHER}(x); with lightly, pass gather_distributed=True",
                )
        return None

    def _layer(self) -> Finding | None:
        if (found := self.layer_difference) is None or found.kind == "loss":
            return None
        gap = "" if math.isnan(found.gap) else f" Rank 0's first sample is off by {found.gap * 100:.3g}% here."
        severity: Severity = "error"
        if found.module in self.ranks[0].replaced_layers:
            message = f"sync_batchnorm=True replaced this layer and dropped its forward.{gap}"
            fix = "drop the flag and call lightning_ddp_guard.SyncBatchNorm.convert_sync_batchnorm(model)"
        elif found.kind == "batchnorm":
            message = f"BatchNorm takes its statistics from a rank's own {found.rows} samples.{gap}"
            fix = "Trainer(sync_batchnorm=True), or accept it with --accept-batchnorm"
            if found.rows >= ACCEPTED_BATCHNORM_SIZE:
                message += f" With {ACCEPTED_BATCHNORM_SIZE} samples a rank or more this is commonly accepted."
                severity = "warning"
        else:
            what = "The input that the step gives this module" if found.kind else "This module's output"
            message = f"{what} for a sample depends on the rest of the rank's batch.{gap}"
            fix = f"take batch statistics over {_GATHER}(x), and mask padding out"
        return self._say(rules.BatchCoupledLayer, found.module, message, fix, severity)

    def _loss_or_unknown(self) -> Finding:
        if losses := self.losses:
            layers = "" if self.one_process.reordered else "The layers agree, but the loss depends on the batch: "
            return self._say(
                rules.BatchCoupledLoss,
                self.layer_difference.module if self.layer_difference else "loss",
                f"{layers}{len(self.ranks)} ranks average {losses[0]:.6g} where one process gets {losses[1]:.6g}.",
                f"compute the loss on {_GATHER}(features); for a mean over tokens or other targets, return"
                " lightning_ddp_guard.global_mean(summed_loss, count)",
            )
        equal = "The loss is equal, but the" if self.reference.losses else "The"
        return self._say(
            rules.GradientMismatch,
            self.tensors[0],
            f"{equal} gradient of {first_few(self.tensors)} differs from one process's.",
            f"look for a collective that drops gradient, such as all_gather, and use {_GATHER}(x); or for"
            " code that changes a gradient before DDP has averaged it",
        )
