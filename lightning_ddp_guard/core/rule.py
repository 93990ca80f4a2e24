"""Rules. A rule is a class named after the mistake, and its docstring is its documentation."""

import inspect
import re
from importlib.resources import files
from typing import ClassVar

from typing_extensions import Unpack

from lightning_ddp_guard.core.finding import Details, Finding, Severity
from lightning_ddp_guard.core.text import suggest

RULES: dict[str, type["Rule"]] = {}


class Rule:
    id: ClassVar[str]
    family: ClassVar[str]  # the callback that turns it on, or "parity"
    repairable: ClassVar[bool]
    repaired_by_default: ClassVar[bool]  # part of `fix=True`
    needs_trainer: ClassVar[bool]  # it makes no sense in another loop
    formerly: ClassVar[tuple[str, ...]]  # ids under which its findings once came; `ignore` takes those too
    folds: ClassVar[bool]  # its findings on many subjects are kept as one

    def __init_subclass__(
        cls,
        family: str,
        repairable: bool = False,
        only_when_named: bool = False,
        needs_trainer: bool = False,
        formerly: tuple[str, ...] = (),
        folds: bool = False,
    ) -> None:
        cls.id = re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()
        cls.family = family
        cls.repairable = repairable
        cls.repaired_by_default = repairable and not only_when_named
        cls.needs_trainer = needs_trainer
        cls.formerly, cls.folds = formerly, folds
        RULES[cls.id] = cls

    @classmethod
    def documentation(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")

    @classmethod
    def example(cls) -> str:
        """A few wrong lines and the right ones, from `examples.md` beside the rule's module."""
        text = files(cls.__module__.rpartition(".")[0]).joinpath("examples.md").read_text("utf-8")
        return text.partition(f"\n## {cls.id}\n")[2].partition("\n## ")[0].strip()

    @classmethod
    def loops(cls) -> str:
        loops = (
            "a Lightning Trainer only"
            if cls.needs_trainer
            else "a Trainer, plain DDP, Fabric, Accelerate and transformers"
        )
        return f"Covers {loops}." + " The repair needs a Trainer." * (cls.repairable and not cls.needs_trainer)

    @classmethod
    def page(cls) -> str:
        return f"{cls.documentation()}\n\n{cls.loops()}\n\n{cls.example()}"

    @classmethod
    def summary(cls) -> str:
        return cls.documentation().partition("\n")[0]

    @classmethod
    def or_repair(cls) -> str:
        """The end of a fix. The engine takes it off where the repair is on already."""
        return f', or pass fix=["{cls.id}"]'

    @classmethod
    def finding(
        cls, severity: Severity, subject: str, message: str, *, fix: str, **details: Unpack[Details]
    ) -> Finding:
        return Finding(cls.id, severity, subject, message, fix, **details)

    @classmethod
    def repair(cls, subject: str, message: str, *, fix: str, ranks: dict[str, str] | None = None) -> Finding:
        """What a repair changed. `fix` says how to do without the repair."""
        return cls.finding("info", subject, message, fix=fix, repaired=True, ranks=ranks or {})


def rule_named(name: str) -> type[Rule]:
    """Find a rule by its id, in any case and with `_` or `-`."""
    wanted = name.strip().lower().replace("_", "-")
    if wanted not in RULES:
        raise ValueError(f"{name.strip()!r} is not a rule. {suggest(wanted, RULES)}")
    return RULES[wanted]
