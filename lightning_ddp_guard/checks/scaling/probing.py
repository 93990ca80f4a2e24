"""Asks schedules about steps that have not come. The user's code is asked in a forked copy, and never in the job."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torch.optim.lr_scheduler import LRScheduler

from lightning_ddp_guard.taps import schedulers
from lightning_ddp_guard.taps.forked import ask_a_copy
from lightning_ddp_guard.taps.schedulers import Curve

MAX_PROBED = 8
SECONDS = 2.0  # the other ranks wait for a round a little longer
Answer = TypeVar("Answer")


def probe(asked: Sequence[tuple[LRScheduler, Callable[[Curve], Answer]]], kind: object) -> dict[int, Answer]:
    """Answers of type `kind`, by position, for those of the first few whose rates follow from the step alone."""

    def answers(users_code: bool) -> Iterator[tuple[int, Answer]]:
        for position, (scheduler, ask) in enumerate(asked[:MAX_PROBED]):
            if schedulers.runs_users_code(scheduler) == users_code and (curve := schedulers.curve_of(scheduler)):
                yield position, ask(functools.cache(curve))

    found = dict(answers(users_code=False))
    if any(schedulers.runs_users_code(scheduler) for scheduler, _ in asked[:MAX_PROBED]):
        found.update(ask_a_copy(lambda: answers(users_code=True), tuple[int, kind], SECONDS))  # type: ignore[valid-type]
    return found
