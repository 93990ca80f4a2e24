"""Faults scheduled by rank and step."""

import time

from lightning.pytorch import Callback

from support.ranks import rank


class At(Callback):
    """Calls `act()` in one hook, on one rank (None: all), when `global_step` is `step`."""

    def __init__(self, hook, culprit, step, act):
        def call(trainer, *_):
            if culprit in (None, rank()) and trainer.global_step == step:
                act()

        setattr(self, hook, call)


def forever():
    time.sleep(3600)
