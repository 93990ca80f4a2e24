"""What the guard says, and the error that carries it."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, TypedDict

from lightning_ddp_guard.core.text import printable, shorten

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")

MAX_SUBJECT = 200
MAX_SENTENCE = 700
MAX_EVIDENCE = 300
_LISTS = ("explains", "subjects", "replaces")


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or worth knowing. `ranks` maps labels such as `"1-7"` to what they showed."""

    rule: str
    severity: Severity
    subject: str
    message: str
    fix: str = ""
    consequence: str = ""
    ranks: dict[str, str] = field(default_factory=dict)
    repaired: bool = False
    stage: str = ""
    epoch: int = 0
    step: int = 0
    explains: tuple[str, ...] = ()  # rules whose findings would be effects of this one
    caused_by: str = ""
    location: str | None = None  # the user's own line: an absolute path, a colon and a number
    subjects: tuple[str, ...] = ()  # where it stands for several, all of them
    replaces: tuple[str, ...] = ()  # rules whose findings of the same audit would misname this fault

    def __post_init__(self) -> None:
        bounded: dict[str, object] = {
            "subject": shorten(self.subject, MAX_SUBJECT),
            "ranks": {ranks: shorten(text, MAX_EVIDENCE) for ranks, text in self.ranks.items()},
            **{name: tuple(getattr(self, name)) for name in _LISTS},
        }
        for name in ("message", "fix", "consequence"):
            bounded[name] = shorten(getattr(self, name), MAX_SENTENCE)
        for name, value in bounded.items():
            object.__setattr__(self, name, value)

    def at_least(self, severity: Severity) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)

    @property
    def grade(self) -> str:
        """Its severity as people read it."""
        return "repaired" if self.repaired else "note" if self.severity == "info" else self.severity

    def covers(self, rule: str, subject: str) -> bool:
        return rule == self.rule and subject in (self.subject, *self.subjects)

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {name: list(getattr(self, name)) for name in _LISTS}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Finding":
        return cls(**{item.name: stored[item.name] for item in fields(cls) if item.name in stored})


class Details(TypedDict, total=False):
    """The optional fields of a finding."""

    consequence: str
    ranks: dict[str, str]
    repaired: bool
    stage: str
    epoch: int
    step: int
    explains: tuple[str, ...]
    location: str | None
    replaces: tuple[str, ...]


class DDPGuardError(RuntimeError):
    """Raised on every rank when a finding reaches `fail_on`. `findings` holds those that did."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__("\n".join(printable(f"[{f.rule}] {f.subject}: {f.message}") for f in self.findings[:5]))

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of the frames."""
        return [f"{type(self).__name__}: {self}"]

    def __reduce__(self) -> tuple[type, tuple[list[Finding]]]:
        return type(self), (self.findings,)
