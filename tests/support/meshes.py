"""Small sharded models, for a plain loop or a Trainer."""

import lightning.pytorch as pl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ddp_guard as guard
from support.jobs import Rows, fit
from support.loops import net


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fsdp(model=None, **settings):
    model = net() if model is None else model
    fully_shard(model[0], **settings)
    return fully_shard(model, **settings)


def split(mesh, model=None, **first):
    model = net() if model is None else model
    return parallelize_module(model, mesh, {"0": ColwiseParallel(**first), str(len(model) - 1): RowwiseParallel()})


def loader_on(mesh, data=None, batch=8):
    data = Rows() if data is None else data
    return DataLoader(data, batch, sampler=DistributedSampler(data, mesh.size(), mesh.get_local_rank()))


def fit_on_a_mesh(model, *loaders, data=2, tensor=1, callbacks=None, **options):
    strategy = pl.strategies.ModelParallelStrategy(data, tensor)
    return fit(model, *loaders, strategy=strategy, callbacks=callbacks or [guard.DDPGuard()], **options)
