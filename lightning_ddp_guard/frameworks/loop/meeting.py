"""Finds out whether all ranks are at one place, where the job itself has no collective that would show it."""

import itertools
import os
from contextlib import suppress

import torch.distributed as dist

from lightning_ddp_guard.peers.channel import Channel, after
from lightning_ddp_guard.peers.connection import GaveUp, StoreConnection, StoreLost
from lightning_ddp_guard.taps import process_group

_groups = itertools.count()  # a launcher's store outlives a group, and an attempt
SECONDS_FOR_THE_STORE = 10


class Meetings:
    def __init__(self) -> None:
        self._connection = StoreConnection(process_group.default_store())
        prefix = f"ddp_guard/loop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_groups)}"
        self._channel = Channel(self._connection, prefix, dist.get_rank(), dist.get_world_size())

    def agree(self, name: str, seconds: float, text: str = "-") -> bool | None:
        """Whether every rank brought the same text. None, on every rank, where one did not come in time."""

        def compare(texts: list[str]) -> str:
            return "same" if len(set(texts)) == 1 else "different"

        if self._channel.world_size == 1:
            return True
        with suppress(GaveUp, StoreLost):
            verdict = self._channel.exchange(
                name, text, compare, after(seconds), after(seconds + SECONDS_FOR_THE_STORE)
            )
            return None if verdict is None else verdict == "same"
        return None

    def close(self) -> None:
        self._connection.close()
