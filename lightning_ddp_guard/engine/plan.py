"""Which observers and repairs run, with which settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lightning_ddp_guard.core.job import Job, team_of
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.record import Frozen
from lightning_ddp_guard.core.rule import RULES, Rule
from lightning_ddp_guard.engine.observer import Observer, Participant
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.report.live import Mark

_ALONE = {"data": "no ranks split the data between them", "batch": "no ranks are tensor-parallel peers"}


class Family(Frozen):
    observers: Sequence[type[Observer]]
    repairs: Sequence[type[Repair]] = ()


class Plan(Frozen):
    options: Options  # for what belongs to the whole run
    families: Mapping[str, tuple[Family, Settings]]

    def terms(self) -> dict[str, Options]:
        """What the ranks must agree on."""
        chosen = {name: settings.options for name, (_, settings) in self.families.items()} | {"": self.options}
        return {name: replace(options, report_dir=None) for name, options in chosen.items()}

    def under(self, terms: Mapping[str, Options]) -> "Plan":
        kept = {name: entry for name, entry in self.families.items() if name in terms}
        return Plan(terms[""], {name: (f, replace(s, options=terms[name])) for name, (f, s) in kept.items()})

    def participants(self, job: Job) -> list[tuple[type[Participant], Settings]]:
        """Those that have something to do in this job."""
        found: list[tuple[type[Participant], Settings]] = []
        for family, settings in self.families.values():
            for kind in (*family.observers, *family.repairs):
                wanted = (rule for rule in kind.rules if not issubclass(kind, Repair) or settings.repairs(rule))
                if any(not _obstacle(kind, rule, settings, job) for rule in wanted):
                    found.append((kind, replace(settings, words=job.words)))
        return found

    def marks_without_evidence(self, job: Job) -> list[Mark]:
        """Why each rule is skipped, until evidence comes."""
        reasons = {
            rule.id: _obstacle(kind, rule, settings, job) or kind.no_evidence
            for family, settings in self.families.values()
            for kind in family.observers
            for rule in kind.rules
        }
        guarded = [rule for rule in RULES.values() if rule.family != "parity"]
        return [(rule.id, "skipped", reasons.get(rule.id, f"{rule.family} is not on")) for rule in guarded]


def _obstacle(kind: type[Participant], rule: type[Rule], settings: Settings, job: Job) -> str:
    topology = job.topology
    if settings.options.ignores(rule.id):
        return "ignored"
    if rule.needs_trainer and job.trainer is None:
        return "it needs a Lightning Trainer"
    if job.stage not in kind.stages:
        return f"it is checked in {' and '.join(kind.stages)} only"
    if topology.world_size == 1:
        return topology.why_no_peers or ("" if kind.runs_alone else "there is one process")
    if len(team_of(job, kind.among)) == 1 and (topology.why_unknown or not kind.runs_alone):
        return topology.why_unknown or _ALONE.get(kind.among, "each rank trains a model of its own")
    return topology.why_no_weights if kind.reads_weights else ""
