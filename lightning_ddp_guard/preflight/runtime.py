"""The first question: do the runtime rules fire, at the number of ranks that the real job has?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from lightning_ddp_guard.checks.batchnorm.judges import LocalLayers
from lightning_ddp_guard.checks.batchnorm.rules import UnsyncedBatchnorm
from lightning_ddp_guard.checks.hangs import rules as hangs
from lightning_ddp_guard.checks.sampling.rules import RepeatedEpochOrder
from lightning_ddp_guard.checks.scaling import rules as scaling
from lightning_ddp_guard.checks.scaling.judges.rates import Rates
from lightning_ddp_guard.checks.scaling.judges.sizes import ScheduleLengths
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import location
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.preflight.compare import projection
from lightning_ddp_guard.preflight.compare.answers import Answer
from lightning_ddp_guard.preflight.compare.projection import Factors
from lightning_ddp_guard.preflight.experiment import Progress
from lightning_ddp_guard.preflight.launch.launcher import Launcher
from lightning_ddp_guard.preflight.record.rehearsals import Rehearsal, Rehearsed

_FOLLOW_THE_RANKS = (
    UnsyncedBatchnorm,
    scaling.UnscaledLr,
    scaling.ScheduleLengthMismatch,
    scaling.ShortAccumulationWindow,
)


class Runtime:
    def __init__(self, launcher: Launcher, rehearsal: Rehearsal, progress: Progress) -> None:
        self._launcher, self._progress = launcher, progress
        progress(f"running the job, cut short, on {(asked := launcher.ranks)} ranks under the guard")
        self.rehearsal, self.ranks = rehearsal, launcher.rehearse(rehearsal)
        if launcher.ranks != asked:
            progress(f"it ran on {launcher.ranks} ranks, which its mesh needs")
        if any(rank.failure and rank.failure.was_cut for rank in self.ranks):
            progress("running it again with its loaders whole, since it counts on their lengths")
            self.rehearsal = replace(rehearsal, cuts_loaders=False)
        elif (
            any(rank.failure and rank.failure.precision_was_changed for rank in self.ranks)
            and not rehearsal.keep_precision
        ):
            progress("running it again in its own precision")
            self.rehearsal = replace(rehearsal, keep_precision=True)
        if self.rehearsal is not rehearsal:
            self.ranks = launcher.rehearse(self.rehearsal)
        self.first = self.ranks[0]
        failed = [rank for rank in self.ranks if rank.failure]
        self._left_waiting = next(
            (r for r in failed if r.failure and r.failure.lost_a_peer and len(failed) < len(self.ranks)), None
        )
        self.failed = None if self._left_waiting else next(iter(failed), None)
        self.hung = bool(self._left_waiting) or any(rank.hung for rank in self.ranks)

    def answer(self, world_size: int) -> Answer:
        first, report = self.first, self.first.report
        checks = report.checks if report else {}
        # A rule that has fired is marked so again by its finding, if that stands.
        marks = [(rule, "passed" if c["status"] == "fired" else c["status"], c["reason"]) for rule, c in checks.items()]
        answer = Answer(
            "", [self._for_a_short_run(f) for f in (report.findings if report else ()) if self._stands(f)], marks
        )
        answer.skip(scaling.ScalingEfficiency.id, "the run is too short to measure gradient noise")
        answer.skip(hangs.SlowRank.id, "this machine says nothing of the real job's speed")
        if self._left_waiting and self._left_waiting.failure and not any(rank.hung for rank in self.ranks):
            done = [rank.rank for rank in self.ranks if not rank.failure]
            answer.findings.append(hangs.left_waiting(done, self._left_waiting.rank, self._left_waiting.failure.line))
        if world_size != self._launcher.ranks:
            self._project(answer, world_size)
        elif batchnorm := first.judged.get(LocalLayers.__name__):  # for its fix, which is not the CPU's
            found = projection.of_batchnorm(batchnorm, 1, len(batchnorm.last))
            self._replace(answer, UnsyncedBatchnorm.id, list(found))
        answer.line = f"{plural(first.steps, 'step')}" + f" in {plural(first.epochs, 'epoch')}" * bool(first.epochs)
        return answer

    def _stands(self, finding: Finding) -> bool:
        """On a CPU, a rank that evaluates alone keeps the others waiting."""
        slow = finding.rule == hangs.StalledRank.id and not any(rank.hung for rank in self.ranks)
        return not slow and finding.rule not in (scaling.ScalingEfficiency.id, hangs.SlowRank.id)

    def _for_a_short_run(self, finding: Finding) -> Finding:
        if finding.rule == RepeatedEpochOrder.id and self.first.epochs_are_made_up:
            harm = "This matters only if the real job gets to the end of its data, which the check cut short."
            return replace(finding, severity="info", consequence=harm)
        return finding

    def _replace(self, answer: Answer, rule: str, findings: Sequence[Finding]) -> None:
        old = next((finding for finding in answer.findings if finding.rule == rule), None)
        where = old.location if old else location(self.first.rates_at)
        answer.findings = [finding for finding in answer.findings if finding.rule != rule]
        judged = [judged.settings for judged in self.first.judged.values() if judged.settings]
        ignores = [settings.options.ignores for settings in judged]
        findings = [replace(f, fix=judged[0].words.in_the_group(f.fix)) for f in findings]
        answer.findings += [
            replace(f, location=where) for f in findings if not any(i(f.rule, f.subject) for i in ignores)
        ]

    def _project(self, answer: Answer, world_size: int) -> None:
        judged, peers = self.first.judged, self.first.ranks_a_batch
        ranks, replicas = self._launcher.ranks // peers, max(1, world_size // peers)  # that split the data
        if ranks == 1:
            for rule in (rule.id for rule in _FOLLOW_THE_RANKS):
                answer.note(rule, world_size, "here all ranks shared one batch")
                self._replace(answer, rule, [])
            return
        rates, layers = judged.get(Rates.__name__), judged.get(LocalLayers.__name__)
        has_reference = rates is not None and (rates.settings is None or rates.settings.arguments is not None)
        has_layers = any(finding.rule == UnsyncedBatchnorm.id for finding in answer.findings)
        by = self._factors(ranks, replicas) if has_reference or has_layers else Factors()
        found: dict[str, list[Finding]] = {rule.id: [] for rule in _FOLLOW_THE_RANKS}
        unclear = f"between one rank and {ranks}, {{}} is neither constant nor proportional"
        if layers and has_layers and by.batch:
            found[UnsyncedBatchnorm.id] += projection.of_batchnorm(layers, by.batch, replicas)
        elif has_layers:
            answer.note(UnsyncedBatchnorm.id, world_size, unclear.format("the batch size"))
        if rates and has_reference and rates.settings and not by.unknown():
            found[scaling.UnscaledLr.id] += projection.of_rates(rates, by, replicas)
        elif has_reference:
            answer.note(
                scaling.UnscaledLr.id,
                world_size,
                unclear.format(by.unknown()[0]) if by.unknown() else "its rule is a function",
            )
        if schedules := judged.get(ScheduleLengths.__name__):
            found[scaling.ScheduleLengthMismatch.id] += projection.of_schedules(schedules, ranks, replicas)
        answer.skip(scaling.ShortAccumulationWindow.id, f"the epoch has another length on {world_size} ranks")
        for rule, findings in found.items():
            self._replace(answer, rule, findings)

    def _factors(self, ranks: int, world_size: int) -> Factors:
        self._progress("running it on one rank, to see what follows the number of ranks")
        alone: Rehearsed = self._launcher.rehearse(replace(self.rehearsal, only_the_rates=True), ranks=1)[0]
        records = [
            cast(Rates, r.judged[Rates.__name__].first[0]) for r in (alone, self.first) if Rates.__name__ in r.judged
        ]
        return projection.factors(records[0], records[1], ranks, world_size) if len(records) == 2 else Factors()
