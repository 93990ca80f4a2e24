"""Fixes as the users of Fabric, Accelerate and transformers would write them, and which of those a job uses."""

import sys

from lightning_ddp_guard.core.wording import Wording
from lightning_ddp_guard.taps import stack

FABRIC_WORDS = Wording(
    set_epoch="call set_epoch(epoch) on the {} at the start of each epoch;"
    " fabric.setup_dataloaders(loader) does that for a loader's own sampler",
    shard_loader="iterate over what fabric.setup_dataloaders(loader) returns",
    one_seed="call fabric.seed_everything with one seed on every rank, never seed + rank",
    seed_steps="call torch.manual_seed(seed + fabric.global_rank) once the model, the split and the loaders are made",
    seed_workers="call fabric.seed_everything(seed, workers=True)",
    sync_batchnorm="call torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) before fabric.setup(model, optimizer)",
    find_unused="pass Fabric(strategy=DDPStrategy(find_unused_parameters=True))",
    register_parameters="make them parameters of a model that goes through fabric.setup(...)",
    call_the_wrapper="call the model that fabric.setup(...) returns, and not the one that it was given",
    share_decision='decide on all ranks together: fabric.all_reduce a flag with reduce_op="max", and act on that',
    shared_values="fabric.all_reduce",
    hidden_collectives="fabric.all_gather, fabric.barrier, fabric.save, a torchmetrics compute() or a forward pass of"
    " the model from fabric.setup",
)

ACCELERATE_WORDS = Wording(
    set_epoch="call set_epoch(epoch) on the {} at the start of each epoch, or iterate over what"
    " accelerator.prepare(loader) returns for a loader with shuffle=True",
    set_epoch_on_resume="call loader.set_epoch(epoch) with the resumed epoch, before the loader is iterated",
    shard_loader="iterate over what accelerator.prepare(loader) returns",
    one_seed="call accelerate.utils.set_seed(seed) with one seed on every rank until the loaders are prepared",
    seed_steps="call accelerate.utils.set_seed(seed, device_specific=True) after accelerator.prepare(...)",
    seed_workers="call accelerate.utils.set_seed(seed, device_specific=True) after accelerator.prepare(...)",
    sync_batchnorm="call torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) before accelerator.prepare(model)",
    find_unused="pass Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])",
    register_parameters="make them parameters of a model that goes through accelerator.prepare(...)",
    call_the_wrapper="call the model that accelerator.prepare(...) returns, and not the unwrapped one",
    share_decision="decide on all ranks together, with accelerator.set_trigger() and accelerator.check_trigger()",
    shared_values="accelerator.reduce",
    hidden_collectives="accelerator.gather, wait_for_everyone, a prepared loader or a forward pass of a prepared model",
)

TRANSFORMERS_WORDS = Wording(
    set_epoch="give the {} a set_epoch method that the loader reaches, and return self.accelerator.prepare(loader)"
    " from get_train_dataloader",
    shard_loader="return self.accelerator.prepare(loader) from get_train_dataloader",
    one_seed="give TrainingArguments one seed and data_seed on every rank, never seed + rank",
    seed_steps="call torch.manual_seed(args.seed + args.process_index) in a callback's on_train_begin",
    seed_workers="call torch.manual_seed(args.seed + args.process_index) in a callback's on_train_begin",
    limit_batches="set TrainingArguments(max_steps=...), within the {} batches that every rank has",
    sync_batchnorm="call torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) before transformers gets the model",
    find_unused="pass TrainingArguments(ddp_find_unused_parameters=True)",
    register_parameters="make them parameters of the model before train() is called",
    call_the_wrapper="in compute_loss, call the model argument, and not self.model or model.module",
    share_decision="set control.should_training_stop from a value that all ranks share, such as a gathered metric",
    step="compute_loss",
    shared_values="self.accelerator.reduce",
    hidden_collectives="evaluate(), predict(), accelerator.gather or a forward pass of the wrapped model",
)

_BY_MODULE = {  # the more specific first
    "transformers.trainer.": TRANSFORMERS_WORDS,
    "lightning.fabric.": FABRIC_WORDS,
    "lightning_fabric.": FABRIC_WORDS,
    "accelerate.": ACCELERATE_WORDS,
}


def is_called_from(*packages: str) -> bool:
    return any(f"{frame.module}.".startswith(packages) for frame in stack.outward())


def words_of_the_caller(before: Wording) -> Wording:
    """Of the framework that this call comes through, if there is one."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    otherwise = ACCELERATE_WORDS if getattr(state, "_shared_state", None) else before
    return next((words for package, words in _BY_MODULE.items() if is_called_from(package)), otherwise)
