"""One recording on the ranks, and the replays in one process that are needed to judge it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from lightning_ddp_guard.preflight.compare import metrics
from lightning_ddp_guard.preflight.compare.runs import compare_runs, step_schedule, took_the_same_inputs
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
        self.asked = run
        self._optional: dict[str, ProcessRecord | None] = {}
        self.store = DiskStore(launcher.store)
        how = ", with BatchNorm synchronised" * run.sync_batchnorm + ", past any clipping" * run.shrink_gradients
        how += ", with simpler random draws" * bool(run.shared_draws or run.uniform_draws)
        progress(f"recording on {launcher.ranks} {options.accelerator.upper()} ranks{how}")
        everyone = launcher.run(run)
        self.peers = [everyone[rank] for rank in everyone[0].peers or (0,)]
        self.ranks = [record for rank, record in enumerate(everyone) if rank == min(record.peers, default=rank)]
        if not any(record.steps for record in self.ranks):
            raise CouldNotRun("the script took no optimizer step in its first epoch; there is nothing to compare.")
        # A replay needs what the ranks were given, and not what they computed.
        recorded = tuple(replace(record, steps=[], step_count=len(record.steps)) for record in self.ranks)
        needs_a_group = not self.ranks[0].has_trainer or self.ranks[0].job.words.is_sharded
        self._run = replace(run, recorded=recorded, with_process_group=needs_a_group)
        self.one_process = self._first_replay()
        if not self.ranks[0].has_trainer:
            self._match_a_plain_loops_batches()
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

    def _replay(self, purpose: str, **changes: object) -> ProcessRecord:
        self._progress(f"replaying in one process{purpose}")
        return self._launcher.run(replace(self._run, **changes))[0]  # type: ignore[arg-type]

    def _optional_replay(self, purpose: str, **changes: object) -> ProcessRecord | None:
        if purpose not in self._optional:
            try:
                self._optional[purpose] = self._replay(purpose, **changes)
            except (ScriptFailed, NotComparable):
                self._optional[purpose] = None
        return self._optional[purpose]

    def _first_replay(self) -> ProcessRecord:
        try:
            return self._replay("")
        except NotComparable:
            validates = self.ranks[0].has_trainer and any(log.validates for log in self.ranks[0].loaders)
            if not validates or self._run.split_validation:
                raise
            # It may be only the validation batches that cannot be joined, and they need not be.
            self._run = replace(self._run, split_validation=True)
            return self._first_replay()
        except ScriptFailed as error:
            first = error
        try:
            if self.ranks[0].has_trainer and self._run.with_process_group:
                raise first
            if self.ranks[0].has_trainer:
                self._run = replace(self._run, with_process_group=True)
                return self._replay(f" with a process group, as without one it {first.failure.summary}")
            self._run = replace(self._run, split_training=True)
            if (split := self._replay(", on the ranks' batches one by one")).fetched[:1] != self.ranks[0].fetched[:1]:
                return split
            raise first
        except ScriptFailed as error:
            self._progress(str(error))
            raise NotComparable(
                f"The script runs on the ranks, but in one process with their joined batch it"
                f" {error.failure.summary}. Take sizes from the batch itself,"
                " and let the code run on one device."
            ) from None

    def _match_a_plain_loops_batches(self) -> None:
        """In one process a loop may accumulate more batches, and one without a loader finds its own."""
        rank_zero, alone, before = self.ranks[0], self.one_process, self._run
        if any(not log.validates for log in rank_zero.loaders):
            if alone.fetched == rank_zero.fetched and not self._run.split_training:
                return
            self._run = replace(self._run, split_training=True)
        elif not took_the_same_inputs(self.ranks, alone):
            self._run = replace(self._run, enlarged_draws=frozenset(alone.unjoined_draws))
        if self._run != before:
            self.one_process = self._optional_replay(", with as many samples a step as the ranks had") or alone
        if not took_the_same_inputs(self.ranks, self.one_process):
            raise NotComparable(
                "One process could not be given the samples that the ranks had in each step. Let a DataLoader batch"
                " them, or keep the global batch the same on any number of ranks."
            )

    def _disagrees(self, one_process: ProcessRecord) -> bool:
        if step_schedule(one_process) != step_schedule(self.ranks[0]):
            return True
        return compare_runs(self.store, self.ranks, one_process).gradients_differ or bool(
            self.differing_metrics(one_process)
        )

    def _try_with_process_group(self) -> None:
        """On one device Lightning's `all_gather` adds no rank dimension, which a script may count on."""
        grouped = self._optional_replay(" with a process group", with_process_group=True)
        if grouped and not self._disagrees(grouped):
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
        how = ("one by one" if split else "joined") + ", backwards" * (order == "backwards")
        purpose = f", validating on the ranks' batches {how}"
        return self._optional_replay(purpose, split_validation=split, validation_order=order)

    def with_the_batches_of(self, rank: int, in_evaluation: bool = False) -> ProcessRecord | None:
        """None for a loop that finds its own batches."""
        if (self._run.split_training and not in_evaluation) or not self.ranks[0].loaders:
            return None
        purpose = f", {'evaluating' if in_evaluation else 'training'} on rank {rank}'s batches alone"
        return self._optional_replay(purpose, only_rank=rank, only_in_evaluation=in_evaluation)

    @property
    def with_other_weights(self) -> ProcessRecord | None:
        return self._optional_replay(", with other weights", other_weights=True)

    def again(self, **changes: object) -> "Experiment":
        return Experiment(self._launcher, self._options, replace(self.asked, **changes), self._progress)  # type: ignore[arg-type]
