"""How the ranks of a plain loop relate, told from the models and the process groups that it has."""

import sys
from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.frameworks.loop.job import LoopJob
from lightning_ddp_guard.taps import census, process_group

SUBGROUP = "ranks are not full replicas when DDP runs on a group of its own"
_SHARDING = ("fsdp", "deepspeed")


def of_replicas() -> Topology:
    return Topology(dist.get_rank(), dist.get_world_size(), dist.get_world_size())


def names_a_subgroup(arguments: Iterable[object]) -> bool:
    """Of DDP's constructor."""
    groups = (value for value in arguments if isinstance(value, dist.ProcessGroup | DeviceMesh))
    return any(group.size() < dist.get_world_size() for group in groups)


def without_ddp(models: Sequence[nn.Module], trained: Sequence[Tensor], splits_the_model: bool) -> Topology:
    """Ranks count as replicas that nothing keeps in step, unless something shows that they are meant to differ."""
    rank, size = dist.get_rank(), dist.get_world_size()
    kinds = {cls for model in models for module in model.modules() for cls in type(module).__mro__}
    sharded = any(word in cls.__module__ for cls in kinds for word in _SHARDING)
    owned = {id(tensor) for model in models for tensor in model.parameters()}
    plain = all(type(tensor) is nn.Parameter for tensor in trained) and any(id(t) in owned for t in trained)
    if process_group.has_subgroups() or (not sharded and (splits_the_model or not plain)):
        return Topology(rank, size, 1, "ranks do not seem to be full replicas, and DDP wraps no model")
    return Topology(rank, size, size, "ranks hold shards of the model" if sharded else "")


def why_replicas_drift(job: LoopJob) -> str:
    """Empty where the ranks are meant to be equal after every step."""
    hooks = [state for wrapper in job.wrappers for _, state in getattr(wrapper, "_comm_hooks", ())]
    names = (cls.__name__ for part in (*hooks, *job.optimizers) for cls in type(part).__mro__)
    local = any(name.startswith("PostLocalSGD") for name in names) or _has_averager()
    return "ranks differ by design under local SGD" if local else ""


def _has_averager() -> bool:
    places = {
        "accelerate.local_sgd": "LocalSGD",
        "torch.distributed.algorithms.model_averaging.averagers": "ModelAverager",
    }
    kinds = [getattr(sys.modules[module], name) for module, name in places.items() if module in sys.modules]
    return bool(kinds) and any(vars(averager).get("enabled", True) for averager in census.search(*kinds))
