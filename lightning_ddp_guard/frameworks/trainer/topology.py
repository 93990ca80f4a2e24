"""How a Trainer's ranks relate."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.frameworks import layout
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes
from lightning_ddp_guard.taps import meshes, process_group

_FLATTENERS = {"strategies.FSDPStrategy": "FSDP1", "strategies.DeepSpeedStrategy": "DeepSpeed"}


def data_shards(trainer: Trainer) -> int:
    return int((getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas") or 0)


def mesh_of(trainer: Trainer) -> DeviceMesh | None:
    is_meshed = isinstance(trainer.strategy, classes("strategies.ModelParallelStrategy"))
    return vars(trainer.strategy).get("_device_mesh") if is_meshed else None


def of_ranks(trainer: Trainer) -> Topology:
    """Before the model is known."""
    strategy = trainer.strategy
    if strategy.root_device.type == "xla" or isinstance(strategy, classes("strategies.XLAStrategy")):
        return Topology(why_no_peers="XLA's ranks share no torch.distributed store over which they could compare")
    # A process group that the Trainer does not use is not this job's.
    if not (process_group.is_initialized() and hasattr(strategy, "cluster_environment")):
        return Topology()
    reason = process_group.why_no_store()
    return Topology(why_no_peers=reason) if reason else layout.of_ddp(None)


def of_model(trainer: Trainer) -> Topology:
    """Of several ranks, once `configure_model` has run."""
    strategy, model = trainer.strategy, trainer.lightning_module
    shards = data_shards(trainer) or dist.get_world_size()
    if library := next((name for path, name in _FLATTENERS.items() if isinstance(strategy, classes(path))), ""):
        return layout.of_flat_shards(library, shards)
    if isinstance(strategy, classes("strategies.DDPStrategy") + classes("strategies.DDPSpawnStrategy")):
        given = getattr(strategy, "_ddp_kwargs", {})
        if (group := given.get("process_group") or given.get("device_mesh")) or shards >= dist.get_world_size():
            return layout.of_meshes(model, shards) if meshes.is_sharded(model) else layout.of_ddp(group)
    if mesh_of(trainer) or meshes.is_sharded(model):
        return layout.of_meshes(model, shards, mesh_of(trainer))
    return layout.of_flat_shards(type(strategy).__name__, shards)
