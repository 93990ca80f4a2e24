"""One recording on the ranks, and the replays in one process that are needed to judge it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from lightning_ddp_guard.preflight.compare import metrics
from lightning_ddp_guard.preflight.compare.runs import compare_runs, step_schedule
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun, ScriptFailed
from lightning_ddp_guard.preflight.launch.launcher import Launcher
from lightning_ddp_guard.preflight.launch.options import ParityOptions
from lightning_ddp_guard.preflight.record.records import NotComparable, Order, ProcessRecord, RunSpec
from lightning_ddp_guard.preflight.record.store import DiskStore

Progress = Callable[[str], None]


class Experiment:
    """Every replay is a fresh run of the script, so each is made only when a question needs it."""

    def __init__(self, launcher: Launcher, options: ParityOptions, run: RunSpec, progress: Progress) -> None:
        self._launcher, self._options, self._progress = launcher, options, progress
        self._asked = run
        self._validated: dict[tuple[bool, Order], ProcessRecord | None] = {}
        self.keeps_precision = run.keep_precision
        self.store = DiskStore(launcher.store)
        how = ", with BatchNorm synchronised" * run.sync_batchnorm + ", past any clipping" * run.shrink_gradients
        progress(f"recording on {options.ranks} {options.accelerator.upper()} ranks{how}")
        self.ranks = launcher.run(run)
        if not any(record.steps for record in self.ranks):
            raise CouldNotRun("Trainer.fit took no optimizer step in its first epoch; there is nothing to compare.")
        # A replay needs what the ranks were given, and not what they computed.
        self._run = replace(run, recorded=tuple(replace(record, steps=[]) for record in self.ranks))
        self.one_process = self._first_replay()
        if len({step_schedule(record) for record in (*self.ranks, self.one_process)}) > 1:
            raise NotComparable(
                "The optimizers step after different batches on the ranks and in one process. Make the steps"
                " independent of the rank and of the number of ranks."
            )
        self.compared = compare_runs(self.store, self.ranks, self.one_process)
        if (
            self.one_process.called_all_gather
            and not self._run.with_process_group
            and self._disagrees(self.one_process)
        ):
            self._try_with_process_group()

    def _replay(self, purpose: str, **changes: bool | Order) -> ProcessRecord:
        self._progress(f"replaying in one process{purpose}")
        return self._launcher.run(replace(self._run, **changes))[0]  # type: ignore[arg-type]

    def _first_replay(self) -> ProcessRecord:
        try:
            return self._replay("")
        except NotComparable:
            if not any(log.validates for log in self.ranks[0].loaders) or self._run.split_validation:
                raise
            # It may be only the validation batches that cannot be joined, and they need not be.
            self._run = replace(self._run, split_validation=True)
            return self._first_replay()
        except ScriptFailed as error:
            first = error
        self._run = replace(self._run, with_process_group=True)
        try:
            return self._replay(f" with a process group, as without one it {first.failure.summary}")
        except ScriptFailed as error:
            self._progress(str(error))
            raise NotComparable(
                f"The script runs on the ranks, but in one process with their joined batch it"
                f" {error.failure.summary}. Take sizes from the batch itself,"
                " and let the code run on one device."
            ) from None

    def _disagrees(self, one_process: ProcessRecord) -> bool:
        if step_schedule(one_process) != step_schedule(self.ranks[0]):
            return True
        return compare_runs(self.store, self.ranks, one_process).gradients_differ or bool(
            self.differing_metrics(one_process)
        )

    def _try_with_process_group(self) -> None:
        """On one device Lightning's `all_gather` adds no rank dimension, which a script may count on."""
        try:
            grouped = self._replay(" with a process group", with_process_group=True)
        except ScriptFailed:
            return
        if not self._disagrees(grouped):
            self._run = replace(self._run, with_process_group=True)
            self.one_process, self.compared = grouped, compare_runs(self.store, self.ranks, grouped)

    def differing_metrics(self, one_process: ProcessRecord) -> list[str]:
        return metrics.differing_keys(self.ranks[0], one_process, self._options.ignore_metrics)

    @cached_property
    def repeated(self) -> ProcessRecord:
        validate = bool(self.differing_metrics(self.one_process))
        try:
            return self._replay(" again, to measure rounding noise", measure_noise=True, validate=validate)
        except ScriptFailed as error:
            raise NotComparable(
                f"The script ran once in one process, but the second time it {error.failure.summary}. Make it"
                " safe to run again."
            ) from None

    def validated(self, split: bool, order: Order) -> ProcessRecord | None:
        """On the ranks' own batches: one by one if `split`, or else joined."""
        split = split or self._run.split_validation
        if (split, order) not in self._validated:
            how = ("one by one" if split else "joined") + ", backwards" * (order == "backwards")
            try:
                record = self._replay(
                    f", validating on the ranks' batches {how}", split_validation=split, validation_order=order
                )
            except (ScriptFailed, NotComparable):
                record = None
            self._validated[split, order] = record
        return self._validated[split, order]

    def past_clipping(self) -> "Experiment | None":
        """The same with gradients that are too small to be clipped, unless this is that already."""
        if self._asked.shrink_gradients:
            return None
        run = replace(self._asked, validate=False, shrink_gradients=True)
        return Experiment(self._launcher, self._options, run, self._progress)
