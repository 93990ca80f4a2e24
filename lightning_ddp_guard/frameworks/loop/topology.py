"""How the ranks of a plain loop relate, told from the models and the process groups that it has."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.frameworks import layout
from lightning_ddp_guard.frameworks.loop.job import LoopJob
from lightning_ddp_guard.taps import census, meshes, process_group

NO_COPIES = "DDP wraps no model, and the ranks do not seem to be copies of one"


def names_a_subgroup(arguments: Iterable[object]) -> bool:
    """Of DDP's constructor."""
    groups = (value for value in arguments if isinstance(value, dist.ProcessGroup | DeviceMesh))
    return any(group.size() < dist.get_world_size() for group in groups)


def of_subgroups(wrappers: Sequence[DistributedDataParallel]) -> Topology:
    first, *others = (layout.of_ddp(wrapper.process_group) for wrapper in wrappers)
    return first if all(other == first for other in others) else layout.unknown("DDP runs on several groups")


def without_ddp(model: nn.Module, trained: Sequence[Tensor], data_shards: int, splits_layers: bool) -> Topology:
    """Ranks count as replicas that nothing keeps in step, unless something shows that they are meant to differ."""
    if meshes.is_sharded(model):
        return layout.of_meshes(model, data_shards)
    if library := layout.flattener_of(model):
        return layout.of_flat_shards(library, data_shards if process_group.has_subgroups() else dist.get_world_size())
    owned = set(map(id, model.parameters()))
    plain = all(type(tensor) is nn.Parameter for tensor in trained) and any(id(t) in owned for t in trained)
    if process_group.has_subgroups() or splits_layers or not plain:
        return layout.unknown(NO_COPIES)
    return replace(layout.of_ddp(None), is_unsynced=True)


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
