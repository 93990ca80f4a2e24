"""The ways in which a run ends without a record."""

from dataclasses import dataclass


class CouldNotRun(RuntimeError):
    """The check has no verdict: its input is wrong, or the script failed or hung."""


@dataclass(frozen=True)
class Failure:
    summary: str  # holds no text of the exception, which may quote samples
    details: str = ""
    not_comparable: bool = False
    precision_was_changed: bool = False  # which may be why it failed


class ScriptFailed(CouldNotRun):
    def __init__(self, place: str, failure: Failure) -> None:
        super().__init__(f"{place} the script {failure.summary}.\n{failure.details}".rstrip())
        self.failure = failure
