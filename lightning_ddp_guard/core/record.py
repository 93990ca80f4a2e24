"""The frozen values that travel between a rank's observers and rank 0's judges."""

from dataclasses import dataclass

from typing_extensions import dataclass_transform


@dataclass_transform(frozen_default=True)
class Frozen:
    """Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Portable(Frozen):
    """Holds plain values only, and crosses ranks under its class's name."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if PORTABLE.setdefault(cls.__name__, cls).__module__ != cls.__module__:
            raise TypeError(f"{PORTABLE[cls.__name__].__module__} already has a {cls.__name__}.")
        PORTABLE[cls.__name__] = cls


PORTABLE: dict[str, type[Portable]] = {}


class Record(Portable):
    """What one rank saw. Its judge runs once every rank of its team has sent one."""


class RecordOf(Record):
    """For an observer that sends several of a kind, such as one a loader. Each subject is judged by itself."""

    subject: str


class Message(Portable):
    """From a judge to the observer or repair on every rank of the team."""


class Question(Message):
    """A message that is answered at once with further records."""


class Memo(Portable):
    """From a judge to its team's first observer, which puts it into its next record. So a judge knows the past."""
