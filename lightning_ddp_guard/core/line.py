"""A line of the user's own code."""

from pathlib import PurePath
from typing import NamedTuple


class Line(NamedTuple):
    file: str  # absolute
    number: int
    function: str = ""
    callee: str = ""  # the name of the function of torch, torchmetrics or the framework that it called

    def __str__(self) -> str:
        """For a sentence."""
        where = f"{PurePath(*PurePath(self.file).parts[-2:])}:{self.number}"
        return f"{where} in {self.function}" if self.function else where

    @property
    def starts_the_loop(self) -> bool:
        """Then whatever happened below it was the framework's own doing."""
        return self.callee in ("fit", "validate", "test", "predict")


def location(*lines: Line | None) -> str | None:
    """A finding's `location`, from the first line that is known."""
    return next((f"{line.file}:{line.number}" for line in lines if line), None)
