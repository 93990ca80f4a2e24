"""How one loader is made."""

from lightning_ddp_guard.core.record import Frozen


class Shape(Frozen):
    """Of one loader on one rank."""

    stream: bool = False  # it is known by what it delivers alone
    iterable_dataset: bool = False
    workers: int = 0
    repeats_on_purpose: bool = False
    size: int | None = None  # of the dataset
    share: int | None = None  # samples an epoch
    injected: bool = False
    items: str = ""  # a digest of the dataset's items in order, where they can be read
    own_shard: bool = False  # the user gave it a DistributedSampler
