"""The default process group: its store, its timeout, and how its failures look."""

import re
from collections.abc import Collection

import torch
import torch.distributed as dist

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.taps.patches import private

_BROKEN = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out waiting|Socket closed|pair closure|NCCL (error|comm)"
    r"|gloo/transport"
)


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_subgroups() -> bool:
    """Whether the job has made a group of fewer than all ranks."""
    return any(group.size() < dist.get_world_size() for group in dist.distributed_c10d._world.pg_names)


def group_of(ranks: Collection[int]) -> dist.ProcessGroup | None:
    """The first one that the job has made of just these ranks."""
    known = dist.distributed_c10d._world.pg_group_ranks
    return next((group for group, members in known.items() if members.keys() == set(ranks)), None)


def why_no_store() -> str:
    """Empty where the ranks share a store."""
    uses_mpi = str(dist.get_backend()).lower() == "mpi"
    return "the MPI backend has no store over which the ranks could compare" if uses_mpi else ""


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def own_connection(store: dist.Store) -> dist.Store:
    """Requests on one connection queue up, so the guard takes its own where torch can make one."""
    return store.clone() if hasattr(store, "clone") else store


def timeout_seconds(device: torch.device) -> float:
    try:
        return float(private(dist.group.WORLD, "_get_backend")(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError, Unavailable):
        return float(private(default_store(), "timeout").total_seconds())


def is_broken_connection(error: BaseException) -> bool:
    """Whether this is what an innocent rank gets when another one has gone."""
    return isinstance(error, RuntimeError) and bool(_BROKEN.search(str(error)))
