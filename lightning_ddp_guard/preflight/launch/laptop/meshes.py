"""A script's device meshes and sharding, on the ranks of this run."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch.distributed import device_mesh
from wrapt import register_post_import_hook

from lightning_ddp_guard.preflight.launch.laptop.aliases import replace_everywhere
from lightning_ddp_guard.preflight.launch.laptop.devices import change_arguments, on_host
from lightning_ddp_guard.preflight.launch.laptop.world import World
from lightning_ddp_guard.preflight.record.records import Seat

_HOMES_OF_POLICIES = ("torch.distributed.fsdp._fully_shard._fsdp_api", "torch.distributed._composable.fsdp._fsdp_api")
Given = dict[str, object]


def install(seat: Seat, world: World, is_compared: bool, note_16_bits: Callable[[], None]) -> None:
    on_cpu = seat.accelerator == "cpu"
    _fit_shapes(world, on_cpu)
    if on_cpu:
        change_arguments(device_mesh.DeviceMesh, lambda given: given.update(device_type=on_host(given["device_type"])))

    def in_full_precision(given: Given) -> None:
        for name in [name for name, value in given.items() if value in (torch.float16, torch.bfloat16)]:
            if not seat.keep_precision:
                given[name] = None
                note_16_bits()

    def change_policies(api: ModuleType) -> None:
        change_arguments(api.MixedPrecisionPolicy, in_full_precision)
        if on_cpu:
            change_arguments(api.CPUOffloadPolicy, lambda given: given.update(pin_memory=False))

    def change_fsdp1(fsdp: ModuleType) -> None:
        def change(given: Given) -> None:
            if on_cpu:
                given.update(device_id=torch.device("cpu"), cpu_offload=None)
            if is_compared:  # flat shards cannot be laid beside one process's tensors
                given.update(sharding_strategy=fsdp.ShardingStrategy.NO_SHARD, use_orig_params=True)
                given.update(device_mesh=None, process_group=None)

        change_arguments(fsdp.FullyShardedDataParallel, change)
        change_arguments(fsdp.MixedPrecision, in_full_precision)

    for name in _HOMES_OF_POLICIES:
        register_post_import_hook(change_policies, name)
    register_post_import_hook(change_fsdp1, "torch.distributed.fsdp.fully_sharded_data_parallel")


def _fit_shapes(world: World, on_cpu: bool) -> None:
    initialise: Callable[..., object] = device_mesh.init_device_mesh

    @functools.wraps(initialise)
    def fitted(device_type: str, mesh_shape: Sequence[int], **kwargs: object) -> object:
        kwargs.pop("backend_override", None)
        return initialise(on_host(device_type) if on_cpu else device_type, world.fit_mesh(mesh_shape), **kwargs)

    replace_everywhere({initialise: fitted})
