"""The options of the strategy and the callbacks, and how those that are given twice are settled."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import cast

from lightning_ddp_guard.core import config, parsing
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.rule import RULES, Rule, rule_named
from lightning_ddp_guard.core.text import suggest

DEFAULT_INTERVAL = 100
OVERRIDES: dict[str, object] = {}  # in the processes of `ddp-guard check`, these beat what the script gives
MATCHED: set[str] = set()  # the entries of `ignore` whose glob has matched a subject in this process


@dataclass(frozen=True)
class Options:
    fail_on: str = "error"
    ignore: tuple[str, ...] = ()  # "rule" or "rule:glob"
    fix: tuple[str, ...] = ()
    report_dir: str | None = None
    every_n_steps: int | None = None  # None: the default interval, which may stretch
    hang_timeout: float = 120.0
    on_hang: str = "report"

    def ignores(self, rule: str, subject: str | None = None) -> bool:
        """Without a subject: whether the whole rule is ignored."""
        ids = (rule, *RULES[rule].formerly) if self.ignore and rule in RULES else (rule,)
        for entry in self.ignore:
            name, _, glob = entry.partition(":")
            matches = subject is not None and (subject == glob or fnmatchcase(subject, glob))
            if name in ids and (not glob or matches):
                MATCHED.add(entry)
                return True
        return False

    def unmatched(self) -> list[str]:
        """An entry without a glob keeps its check from running, so there is no telling what it would match."""
        return [entry for entry in self.ignore if ":" in entry and entry not in MATCHED]

    def fails(self, finding: Finding) -> bool:
        return self.fail_on != "never" and finding.at_least("error" if self.fail_on == "error" else "warning")


def _rule(name: str, text: str) -> type[Rule]:
    try:
        return rule_named(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _ignore(name: str, value: object) -> tuple[str, ...]:
    entries = [entry.partition(":") for entry in parsing.items(name, value)]
    return tuple(f"{_rule(name, rule).id}:{glob.strip()}".rstrip(":") for rule, _, glob in entries)


def _fix(name: str, value: object) -> tuple[str, ...]:
    chosen: list[str] = []
    for entry in parsing.items(name, str(value) if isinstance(value, int) else value):
        if (everything := parsing.switch(entry)) is not None:
            chosen += [rule.id for rule in RULES.values() if everything and rule.repaired_by_default]
        elif (rule := _rule(name, entry)).repairable:
            chosen.append(rule.id)
        else:
            repairable = [rule.id for rule in RULES.values() if rule.repairable]
            raise ValueError(f"{name}: {rule.id!r} has no repair. {suggest(rule.id, repairable)}")
    return tuple(sorted(set(chosen)))


def _folder(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"{name}={value!r} is not valid. It must be a folder's path or an fsspec URL.")
    return parsing.path(os.fspath(value))


_PARSERS: dict[str, Callable[[str, object], object]] = {
    "fail_on": lambda name, value: parsing.choice(name, value, ("error", "warning", "never")),
    "ignore": _ignore,
    "fix": _fix,
    "report_dir": _folder,
    "every_n_steps": parsing.positive_integer,
    "hang_timeout": parsing.positive_number,
    "on_hang": lambda name, value: parsing.choice(name, value, ("report", "abort")),
}


def switched_off() -> bool:
    value = os.environ.get("DDP_GUARD", "")
    return bool(value.strip()) and not parsing.boolean("DDP_GUARD", value)


def parse_given(**arguments: object) -> dict[str, object]:
    """The arguments that were given, checked. So are the variables and the file, so that a typo fails early."""
    given = {name: _PARSERS[name](name, value) for name, value in arguments.items() if value is not None}
    if not switched_off():
        resolve(given)
    return given


def resolve(*layers: Mapping[str, object]) -> Options:
    """The first layer that gives an option wins, then its variable, then the file. Lists of ignored rules add up."""
    values: dict[str, object] = {}
    configured = config.read()
    for name, parse in _PARSERS.items():
        if given := [layer[name] for layer in (OVERRIDES, *layers) if name in layer]:
            values[name] = sum(cast(list[tuple[str, ...]], given), ()) if name == "ignore" else given[0]
        elif found := configured.get(name):
            values[name] = parse(*found)
    return Options(**values)  # type: ignore[arg-type]  # each parser gives its field's type
