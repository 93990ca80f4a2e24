"""The ways in which a run ends without a record."""

from lightning_ddp_guard.preflight.record.failure import Failure


class CouldNotRun(RuntimeError):
    """The check has no verdict: its input is wrong, or the script failed or hung."""


class ScriptFailed(CouldNotRun):
    def __init__(self, place: str, failure: Failure) -> None:
        super().__init__(f"{place} the script {failure.summary}.\n{failure.details}".rstrip())
        self.failure = failure
