"""Device meshes, DTensors and `fully_shard`. Nothing here runs a collective, or imports what the job has not."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.distributed._composable_state import _get_module_state
from torch.distributed.device_mesh import DeviceMesh
from wrapt import register_post_import_hook

from lightning_ddp_guard.core.topology import Team, Topology
from lightning_ddp_guard.taps.patches import private
from lightning_ddp_guard.taps.tap import Taps

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.tensor import DTensor

_STATE_MODULES = ("torch.distributed.fsdp._fully_shard._fsdp_state", "torch.distributed._composable.fsdp._fsdp_state")
_seen_being_sharded: WeakSet[nn.Module] = WeakSet()
# The parameters that their layers had then. By name: a weak reference to a tensor makes `to_empty` raise.
_offered: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def is_distributed(tensor: object) -> TypeGuard["DTensor"]:
    return type(tensor) is not Tensor and hasattr(tensor, "_local_tensor")


def is_partial(tensor: Tensor) -> bool:
    """Whether each rank holds a term of a sum, as for some gradients."""
    return is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements)


def lines_of(mesh: DeviceMesh) -> list[Team]:
    """For each dimension, the ranks along it through this one. Empty where this rank is not on the mesh."""
    place, grid = list(mesh.get_coordinate() or ()), mesh.mesh
    cuts = (tuple(slice(None) if other == dim else at for other, at in enumerate(place)) for dim in range(len(place)))
    return [tuple(sorted(grid[cut].tolist())) for cut in cuts]


def ranks_of(mesh: DeviceMesh) -> Team:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was cut from."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    known = sys.modules[DeviceMesh.__module__]._mesh_resources
    return (getattr(known, "get_root_mesh", None) or known.get_parent_mesh)(mesh) or mesh


def replicated_lines(mesh: DeviceMesh, placements: Sequence[object]) -> list[Team]:
    return [line for line, placement in zip(lines_of(mesh), placements) if private(placement, "is_replicate")()]


class ReplicaFinder:
    """Which ranks hold the same bytes of a tensor. Few layouts serve all of a model's tensors."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._known: dict[tuple[DeviceMesh, tuple[bool, ...]], Team] = {}

    def __call__(self, tensor: Tensor) -> Team:
        if not is_distributed(tensor):
            return self._topology.model
        mesh, placements = tensor.device_mesh, tensor.placements
        if (layout := (mesh, tuple(placement.is_replicate() for placement in placements))) not in self._known:
            self._known[layout] = self._topology.replicas(set(ranks_of(mesh)), replicated_lines(mesh, placements))
        return self._known[layout]


def _own_groups(module: nn.Module) -> Sequence["FSDPParamGroup"]:
    state = getattr(_get_module_state(module), "__dict__", {})
    return state.get("_fsdp_param_groups") or list(filter(None, [state.get("_fsdp_param_group")]))


def shard_groups(model: nn.Module) -> list["FSDPParamGroup"]:
    """What each call of `fully_shard` has made."""
    return list({id(group): group for module in model.modules() for group in _own_groups(module)}.values())


def reduces_gradients(groups: Sequence["FSDPParamGroup"]) -> bool:
    """Whether a backward pass made now would average them."""
    return bool(groups) and groups[0].reduce_grads and groups[0].all_reduce_grads


def managed_ids(model: nn.Module) -> set[int]:
    """Of the parameters whose gradients `fully_shard` averages."""
    return {id(managed.sharded_param) for group in shard_groups(model) for managed in group.fsdp_params}


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """As optimizers hold them. In a pass, and after an evaluation, modules hold gathered copies in their place."""
    shards = {
        id(getattr(managed._module_info.module, managed._module_info.param_name)): managed.sharded_param
        for group in shard_groups(model)
        for managed in group.fsdp_params
    }
    return {name: shards.get(id(tensor), tensor) for name, tensor in model.named_parameters()}


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_distributed, named_parameters(model).values()))


def follow_sharding(taps: Taps) -> None:
    """For `ignored_ids`: `fully_shard` keeps no list of what it was told to leave alone."""

    def shards(_: object, modules: Sequence[nn.Module], *__: object, **___: object) -> None:
        _seen_being_sharded.update(modules)
        _offered.update((layer, set(layer._parameters)) for module in modules for layer in module.modules())

    def attach(module: ModuleType) -> None:
        taps.before(private(module, "FSDPState"), "init", shards)

    waiting = [taps.contain(attach)]  # an import hook cannot be taken off, and must not keep the job alive
    taps.defer(waiting.clear)
    for name in _STATE_MODULES:
        register_post_import_hook(lambda module: [act(module) for act in waiting], name)


def ignored_ids(model: nn.Module) -> Iterator[int]:
    """Of parameters inside a sharded module that were left out on purpose, and not added afterwards."""
    managed, current = managed_ids(model), set(map(id, named_parameters(model).values()))
    for module in (module for module in model.modules() if hasattr(_get_module_state(module), "_is_root")):
        for layer in module.modules():
            for name, tensor in layer._parameters.items():
                was_there = name in _offered.get(layer, ()) or module not in _seen_being_sharded
                if was_there and id(tensor) in current and id(tensor) not in managed:
                    yield id(tensor)


def tap_replicated_inputs(taps: Taps, note: Callable[[Tensor, list[Team]], None]) -> None:
    """Tell `note` of each plain tensor that is taken, unseen, to be equal along some lines of a mesh."""

    def wraps(
        local_tensor: Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[object] | None = None,
        *,
        run_check: bool = False,
        **_: object,
    ) -> None:
        if device_mesh is not None and not run_check:  # which would broadcast it
            note(local_tensor, replicated_lines(device_mesh, placements) if placements else lines_of(device_mesh))

    kind = next(cls for cls in Tensor.__subclasses__() if cls.__name__ == "DTensor")
    taps.before(kind, "from_local", wraps, in_compiled_code=False)
