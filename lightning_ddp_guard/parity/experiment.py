"""One recording on the ranks, and the replays in one process that are needed to judge it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from lightning_ddp_guard.parity import gradients, metrics
from lightning_ddp_guard.parity.gradients import Comparison
from lightning_ddp_guard.parity.launch import Launcher, ScriptFailed
from lightning_ddp_guard.parity.records import CouldNotRun, NotComparable, Plan, Settings, Trace
from lightning_ddp_guard.parity.store import Store

Progress = Callable[[str], None]


class Experiment:
    """Every replay is a fresh run of the script, so each is made only when a question needs it."""

    def __init__(self, launcher: Launcher, settings: Settings, plan: Plan, progress: Progress) -> None:
        self._launcher, self._settings, self._progress = launcher, settings, progress
        self.store = Store(launcher.store)
        synchronised = ", with BatchNorm synchronised" if plan.sync_batchnorm else ""
        progress(f"recording on {settings.ranks} {settings.accelerator.upper()} ranks{synchronised}")
        self.ranks = launcher.run(plan)
        if not any(trace.steps for trace in self.ranks):
            raise CouldNotRun("Trainer.fit took no optimizer step in its first epoch; there is nothing to compare.")
        # A replay needs what the ranks were given, and not what they computed.
        self._plan = replace(plan, recorded=tuple(replace(trace, steps=[]) for trace in self.ranks))
        self.alone = self._first_replay()
        if len({_schedule(trace) for trace in (*self.ranks, self.alone)}) > 1:
            raise NotComparable(
                "The optimizers step after different batches on the ranks and in one process. Make the steps"
                " independent of the rank and of the number of ranks."
            )
        self.comparisons = self._compare(self.alone)
        if self.alone.called_all_gather and not self._plan.group_of_one and self._disagrees(self.alone):
            self._try_group_of_one()

    def _replay(self, purpose: str, **changes: bool) -> Trace:
        self._progress(f"replaying in one process{purpose}")
        return self._launcher.run(replace(self._plan, **changes))[0]  # type: ignore[arg-type]

    def _first_replay(self) -> Trace:
        try:
            return self._replay("")
        except NotComparable:
            if not any(log.validates for log in self.ranks[0].loaders) or self._plan.split_validation:
                raise
            # It may be only the validation batches that cannot be joined, and they need not be.
            self._plan = replace(self._plan, split_validation=True)
            return self._first_replay()
        except ScriptFailed as error:
            first = error
        self._plan = replace(self._plan, group_of_one=True)
        try:
            return self._replay(f" with a process group, as without one it {first.failure.summary}")
        except ScriptFailed as error:
            self._progress(str(error))
            raise NotComparable(
                f"The script runs on the ranks, but in one process with their joined batch it"
                f" {error.failure.summary}. Take sizes from the batch itself,"
                " and let the code run on one device."
            ) from None

    def _disagrees(self, alone: Trace) -> bool:
        if _schedule(alone) != _schedule(self.ranks[0]):
            return True
        return any(c.differs for c in self._compare(alone).values()) or bool(self.differing_metrics(alone))

    def _try_group_of_one(self) -> None:
        """On one device Lightning's `all_gather` adds no rank dimension, which a script may count on."""
        try:
            grouped = self._replay(" with a process group", group_of_one=True)
        except ScriptFailed:
            return
        if not self._disagrees(grouped):
            self._plan = replace(self._plan, group_of_one=True)
            self.alone, self.comparisons = grouped, self._compare(grouped)

    def _compare(self, alone: Trace) -> dict[int, Comparison]:
        """Steps at which one process has no finite gradient, as when a loss scale overflows, are left out."""
        tolerance = gradients.tolerance(max(alone.epsilon, self.ranks[0].epsilon))
        found = (
            Comparison(gradients.pairs(self.store, ours.gradients, theirs.gradients), tolerance)
            for ours, theirs in zip(alone.steps, self.ranks[0].steps)
        )
        return {index: c for index, c in enumerate(found) if math.isfinite(c.norm) and (c.norm or c.error)}

    def differing_metrics(self, alone: Trace) -> list[str]:
        keys = metrics.shared_keys(self.ranks[0], alone, self._settings.ignore_metrics)
        return [key for key in keys if not metrics.same(key, self.ranks[0], alone)]

    @cached_property
    def repeated(self) -> Trace:
        validate = bool(self.differing_metrics(self.alone))
        try:
            return self._replay(" again, to measure rounding noise", measure_noise=True, validate=validate)
        except ScriptFailed as error:
            raise NotComparable(
                f"The script ran once in one process, but the second time it {error.failure.summary}. Make it"
                " safe to run again."
            ) from None

    def split_validation(self) -> Trace | None:
        try:
            return self._replay(", validating on the ranks' batches one by one", split_validation=True)
        except ScriptFailed:
            return None

    def allow_for_noise(self) -> None:
        for index, (ours, again) in enumerate(zip(self.alone.steps, self.repeated.steps)):
            if index in self.comparisons:
                noise = gradients.pairs(self.store, ours.gradients, again.gradients)
                self.comparisons[index] = replace(self.comparisons[index], repeated=noise)
        # Rounding comes in rare jumps, as when a ReLU flips, so one step alone may not show it.
        for index, comparison in self.comparisons.items():
            noises = [other.noise for other in self.steps_like(index).values()]
            self.comparisons[index] = replace(comparison, other_noise=max(noises))

    def steps_like(self, index: int) -> dict[int, Comparison]:
        """The steps of the same optimizer."""
        steps = self.alone.steps
        return {i: c for i, c in self.comparisons.items() if steps[i].optimizer == steps[index].optimizer}

    def differing_losses(self, index: int) -> tuple[float, float] | None:
        """The ranks' mean loss and one process's, for the step's first backward pass where they differ."""
        tolerance = max(1e-5, self.comparisons[index].tolerance / 30, 2 * self.alone.loss_epsilon)
        for *on_ranks, alone in zip(*(trace.steps[index].losses for trace in (*self.ranks, self.alone))):
            mean = sum(on_ranks) / len(on_ranks)
            if not math.isclose(mean, alone, rel_tol=tolerance, abs_tol=tolerance / 100):
                return mean, alone
        return None

    def ranks_got_the_same_samples(self) -> bool:
        training = [[log.passes for log in trace.loaders if not log.validates] for trace in self.ranks]
        known = any(batch.collated for passes in training[0] for batches in passes for batch in batches)
        return known and all(passes == training[0] for passes in training)


def _schedule(trace: Trace) -> tuple[tuple[int, int], ...]:
    return tuple((step.batch, step.optimizer) for step in trace.steps)
