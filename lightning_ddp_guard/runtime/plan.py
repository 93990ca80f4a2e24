"""Which checks run, with which options."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.runtime.check import Check
from lightning_ddp_guard.runtime.handoff import Handoff
from lightning_ddp_guard.runtime.run import Run

Mark = tuple[str, str, str]


@dataclass(frozen=True)
class Family:
    checks: tuple[type[Check], ...]
    options: Options
    settings: Any = None


@dataclass(frozen=True)
class Plan:
    options: Options  # for what belongs to the whole run
    families: dict[str, Family]
    handoffs: list[Handoff]

    def terms(self) -> dict[str, Any]:
        """What the ranks must agree on."""
        chosen = {name: family.options for name, family in self.families.items()} | {"": self.options}
        return {name: asdict(replace(options, report_dir=None)) for name, options in chosen.items()}

    def under(self, terms: dict[str, Any]) -> "Plan":
        def options(name: str) -> Options:
            values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in terms[name].items()}
            return Options(**values)

        agreed = {name: replace(f, options=options(name)) for name, f in self.families.items() if name in terms}
        return Plan(options(""), agreed, self.handoffs)

    def checks_for(self, run: Run) -> tuple[list[Check], list[Mark]]:
        """The checks that apply, and why each rule is skipped until evidence comes."""
        checks, reasons = [], dict[str, str]()
        for family in self.families.values():
            for kind in family.checks:
                obstacle = _obstacle(kind, run)
                if kind.is_repair:
                    repair = kind(run, family.options, family.settings)
                    checks += [repair] if not obstacle and any(map(repair.repairs, kind.rules)) else []
                    continue
                for rule in kind.rules:
                    reasons[rule.id] = "ignored" if family.options.ignores(rule.id) else obstacle or kind.no_evidence
                if not obstacle and not all(family.options.ignores(rule.id) for rule in kind.rules):
                    checks.append(kind(run, family.options, family.settings))
        guarded = [rule for rule in RULES.values() if rule.family != "parity"]
        return checks, [(r.id, "skipped", reasons.get(r.id, f"{r.family} is not on")) for r in guarded]


def _obstacle(kind: type[Check], run: Run) -> str:
    if run.stage not in kind.stages:
        return f"it is checked in {' and '.join(kind.stages)} only"
    if run.world_size == 1:
        return "" if kind.runs_alone else "there is one process"
    no_replicas = ddp.why_no_replicas(run.trainer) if kind.needs_replicas else ""
    return no_replicas or (ddp.why_data_is_shared(run.trainer) if kind.needs_own_data else "")
