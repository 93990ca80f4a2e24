"""How a fix is said in the user's framework. The defaults speak plain torch; a driver replaces what differs."""

import re
from dataclasses import replace

from lightning_ddp_guard.core.record import Frozen

_BLOCK = re.compile(r"(lightning_ddp_guard\.(?:gather|global_mean|AccumulatedMean|SyncBatchNorm\.\w+))\(([^()]*)\)")
_OWN_SEED = re.compile(r"(?<!never )seed \+ (?:\w+\.global_)?rank")


class Wording(Frozen):
    # Whole instructions. `{}` stands for the class or number that the finding names.
    set_epoch: str = "call sampler.set_epoch(epoch) on the {} at the start of each epoch"
    set_epoch_on_resume: str = "call sampler.set_epoch(epoch) with the resumed epoch, before the loader is iterated"
    shard_loader: str = "give the loader a DistributedSampler"
    one_seed: str = "give the sampler one seed on every rank, never seed + rank"
    seed_steps: str = "call torch.manual_seed(seed + rank) once the model, the split and the sampler are made"
    seed_workers: str = "give the DataLoader generator=torch.Generator().manual_seed(seed + rank)"
    limit_batches: str = "leave the loop after {} batches on every rank"
    sync_batchnorm: str = "call torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) before DDP wraps the model"
    find_unused: str = "pass find_unused_parameters=True to DistributedDataParallel"
    register_parameters: str = "make them parameters of a model that DistributedDataParallel wraps"
    wrap_model: str = "train what DistributedDataParallel(model) returns"
    call_the_wrapper: str = "call the DistributedDataParallel wrapper itself, and not its .module, for the forward pass"
    share_decision: str = "decide on all ranks together: dist.all_reduce a flag with ReduceOp.MAX, and act on that"
    rescale_mean: str = "call mean.rescale(optimizer) before each step"
    leave_sharding_off: str = "take the DistributedSampler out"
    # Parts of sentences.
    sharder: str = "your DistributedSampler"
    reference: str = "watch(reference_lr=..., reference_batch_size=...), or those flags of ddp-guard run"
    step: str = "the training step"
    shared_values: str = "dist.all_reduce"
    hidden_collectives: str = "a collective, a torchmetrics compute() or a forward pass of the DDP wrapper"
    mesh: str = "mesh"  # the framework's own
    # Of a job on a mesh, or in groups.
    is_sharded: bool = False
    data_group: str = ""  # code that gives the data-parallel group; empty where that is all ranks
    data_rank: str = ""

    def for_group(self, group: str, rank: str) -> "Wording":
        shard = f"give the loader DistributedSampler(data, num_replicas={group}.size(), rank={rank})"
        return replace(self, data_group=group, data_rank=rank, shard_loader=shard)

    def of_the_averaging(self, text: str) -> str:
        """Which is written for DDP."""
        return re.sub(r"\bDDP(?= (already|averag|has|weighs))", "fully_shard", text) if self.is_sharded else text

    def in_the_group(self, fix: str) -> str:
        """Fixes are written for all ranks. This one names the data-parallel group, where that is smaller."""
        if not self.data_group:
            return fix
        fix = _BLOCK.sub(lambda call: f"{call[1]}({', '.join(filter(None, (call[2], self.data_group)))})", fix)
        return _OWN_SEED.sub(f"seed + {self.data_rank}", fix)
