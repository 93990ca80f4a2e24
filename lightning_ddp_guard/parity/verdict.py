"""The whole check: what to run next, and what the results allow us to say."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.text import Text

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.core.text import first_few, plural
from lightning_ddp_guard.parity import metrics
from lightning_ddp_guard.parity.causes import Diagnosis
from lightning_ddp_guard.parity.experiment import Experiment, Progress
from lightning_ddp_guard.parity.launch import Launcher
from lightning_ddp_guard.parity.records import CouldNotRun, Job, NotComparable, Plan, Settings
from lightning_ddp_guard.parity.rules import MetricParity
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.report.document import Report

_LARGEST_ROUNDING = 0.03  # faults start at about 0.05, so a larger error is never called a match
_LARGEST_ERROR = 1e30  # JSON has no infinity
_RANDOM = (
    "draws random numbers other than dropout, and they are not the same on the ranks and in one process. Draw"
    " them in the dataset, or switch them off for this check."
)


@dataclass
class Outcome:
    ranks: int
    findings: list[Finding] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why something could not be compared
    notes: list[str] = field(default_factory=list)
    steps: int = 0
    gradient_error: float | None = None
    tolerance: float | None = None
    gradients_agree: bool = False
    metrics: list[str] = field(default_factory=list)  # those that were compared

    @property
    def verdict(self) -> str:
        return "mismatch" if self.findings else "inconclusive" if self.reasons else "match"

    def report(self) -> Report:
        names = ("verdict", "gradient_error", "tolerance", "steps", "metrics", "notes")
        section = {name: getattr(self, name) for name in names} | {"reason": " ".join(self.reasons)}
        report = Report(self.ranks, sections={"parity": section})
        for rule in (rule for rule in RULES.values() if rule.family == "parity"):
            if rule is MetricParity:
                passed, reason = bool(self.metrics), "no validation value was compared"
            else:
                passed, reason = self.gradients_agree, "the gradients were not shown to agree"
            report.mark(rule.id, "passed" if passed else "skipped", "" if passed else reason)
        for finding in self.findings:
            report.add(finding)
        return report

    def texts(self) -> list[Text]:
        texts = terminal.news_text(self.findings) + [Text()] * bool(self.findings)
        texts += [terminal.remark(f"note: {note}") for note in self.notes]
        texts += [terminal.remark(f"cannot compare: {reason}") for reason in self.reasons]
        summary = f"{self.verdict}: {self.ranks} ranks against one process"
        if self.gradient_error is not None:
            summary += f", {plural(self.steps, 'optimizer step')}, gradient error {self.gradient_error:.1e}"
            summary += f" (tolerance {self.tolerance:.1e}), {plural(len(self.metrics), 'validation value')}"
        return [*texts, terminal.remark(summary)]


def check(job: Job, settings: Settings, progress: Progress) -> Outcome:
    outcome = Outcome(settings.ranks)
    with tempfile.TemporaryDirectory(prefix="ddp-guard-parity-", ignore_cleanup_errors=True) as folder:
        launcher = Launcher(job, settings, Path(folder))
        try:
            experiment = Experiment(
                launcher, settings, Plan(sync_batchnorm=settings.accept_batchnorm), progress
            )
            outcome.notes += experiment.ranks[0].notes
            if settings.accept_batchnorm:
                outcome.notes.append("BatchNorm was compared as if it were synchronised.")
            is_batchnorm = _judge_gradients(experiment, outcome)
            _judge_metrics(experiment, settings, outcome)
            if is_batchnorm:
                _look_past_batchnorm(launcher, settings, progress, outcome)
        except NotComparable as error:
            outcome.reasons.append(str(error))
    return outcome


def _judge_gradients(experiment: Experiment, outcome: Outcome) -> bool:
    """Returns whether the cause is an unsynchronised BatchNorm."""
    ranks, alone, comparisons = experiment.ranks, experiment.alone, experiment.comparisons
    if not comparisons:
        raise NotComparable("Every gradient is zero or not finite. Use more steps, or a model that trains.")

    def diagnose() -> Diagnosis | None:
        differs = any(comparison.differs for comparison in comparisons.values())
        return Diagnosis(ranks, alone, comparisons, experiment.store) if differs else None

    diagnosis = diagnose()
    # A BatchNorm that turns equal input into other output is proof, whatever else goes on in the step.
    is_batchnorm = diagnosis is not None and diagnosis.is_batchnorm
    doubts = []
    if diagnosis and not is_batchnorm:
        drew_apart = len({trace.steps[diagnosis.index].draws for trace in (*ranks, alone)}) > 1
        if drew_apart or "training" in experiment.repeated.private_draws:
            doubts.append(f"The training step {_RANDOM}")
        else:
            experiment.allow_for_noise()
            diagnosis = diagnose()
            is_batchnorm = diagnosis is not None and diagnosis.is_batchnorm
            doubts += _doubts(experiment, diagnosis)
    worst = max(comparisons.values(), key=lambda comparison: comparison.error)
    outcome.steps, outcome.tolerance = len(comparisons), min(worst.allowed, _LARGEST_ERROR)
    outcome.gradient_error = min(worst.error, _LARGEST_ERROR)
    if doubts:
        outcome.reasons.append(doubts[0])
    elif diagnosis:
        outcome.findings.append(diagnosis.finding())
    elif experiment.ranks_got_the_same_samples():
        outcome.reasons.append(
            "All ranks train on the same samples, which hides most faults. Shard the data."
        )
    else:
        outcome.gradients_agree = True
    return is_batchnorm and not doubts


def _doubts(experiment: Experiment, diagnosis: Diagnosis | None) -> list[str]:
    judged = [diagnosis.comparison] if diagnosis else list(experiment.comparisons.values())
    worst = max(judged, key=lambda comparison: comparison.error)
    if diagnosis is None:
        too_noisy = worst.error > _LARGEST_ROUNDING
    else:
        too_noisy = worst.noise > _LARGEST_ROUNDING and worst.error < 10 * worst.noise
    if too_noisy:
        return [
            f"Two runs in one process differ by {worst.noise:.1e}, so an error of"
            f" {worst.error:.1e} decides nothing. Use precision 32 or 64, and seed all that the step draws."
        ]
    if diagnosis is None:
        return []
    if experiment.alone.concatenated and not diagnosis.layers_agree and not diagnosis.is_batchnorm:
        return [
            "The loader makes whole batches by itself, and their first dimension may not be the samples."
            " Let a DataLoader batch single samples."
        ]
    return experiment.ranks[0].doubts + experiment.alone.doubts


def _judge_metrics(experiment: Experiment, settings: Settings, outcome: Outcome) -> None:
    ranks, alone = experiment.ranks, experiment.alone
    differing = experiment.differing_metrics(alone)
    outcome.metrics = [
        k for k in metrics.shared_keys(ranks[0], alone, settings.ignore_metrics) if k not in differing
    ]
    if unpaired := sorted(ranks[0].metrics.keys() ^ alone.metrics.keys()):
        outcome.notes.append(f"Logged in only one of the two runs, and not compared: {first_few(unpaired)}.")
    if not differing:
        return
    drew_apart = len({trace.validation_draws for trace in (*ranks, alone)}) > 1
    if drew_apart or "validation" in experiment.repeated.private_draws:
        outcome.reasons.append(f"{first_few(differing)}: validation {_RANDOM}")
        return
    if unsteady := [
        key for key in differing if not metrics.same(key, alone, experiment.repeated, exactly=True)
    ]:
        outcome.notes.append(
            f"Not repeatable in one process, like a timing, and not compared: {first_few(unsteady)}."
        )
    differing = [key for key in differing if key not in unsteady]
    split = experiment.split_validation() if differing else None
    if by_size := [key for key in differing if split and metrics.same(key, ranks[0], split)]:
        outcome.notes.append(
            f"Equal only at the ranks' batch size, on which it depends: {first_few(by_size)}."
        )
    wrong = [key for key in differing if key not in by_size]
    if wrong and alone.doubts:
        outcome.reasons.append(f"{first_few(wrong)}: {alone.doubts[0]}")
        wrong = []
    outcome.metrics += by_size + wrong
    outcome.findings += [metrics.finding(key, ranks, alone) for key in wrong]


def _look_past_batchnorm(
    launcher: Launcher, settings: Settings, progress: Progress, outcome: Outcome
) -> None:
    beyond = Outcome(settings.ranks)
    try:
        _judge_gradients(
            Experiment(launcher, settings, Plan(validate=False, sync_batchnorm=True), progress), beyond
        )
    except NotComparable as error:
        beyond.reasons.append(str(error))
    except CouldNotRun:
        beyond.reasons.append("The script failed or timed out with synchronised layers.")
    for finding in beyond.findings:
        outcome.findings.append(replace(finding, message=f"With BatchNorm synchronised: {finding.message}"))
    if beyond.reasons:
        outcome.notes.append(f"A second cause behind BatchNorm cannot be ruled out. {beyond.reasons[0]}")
    elif beyond.gradients_agree:
        outcome.notes.append(
            f"With BatchNorm synchronised the gradients agree (error {beyond.gradient_error:.1e})."
        )
