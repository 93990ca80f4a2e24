"""How the ranks of a job relate to each other."""

from lightning_ddp_guard.core.record import Frozen


class Topology(Frozen):
    rank: int = 0
    world_size: int = 1
    data_shards: int = 1  # the data is cut into this many; with fewer than ranks, some ranks share their batches
    why_no_replicas: str = ""  # empty where every rank holds the same bytes of the whole model
    why_no_peers: str = ""  # for a job of several processes that the guard cannot reach; it then has one rank

    @property
    def why_data_is_shared(self) -> str:
        """Empty where every rank is meant to get samples of its own."""
        shared = self.data_shards < self.world_size
        return "ranks are not full replicas under model parallelism, and share their batches" if shared else ""
