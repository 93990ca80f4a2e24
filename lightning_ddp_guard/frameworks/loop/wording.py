"""Fixes as the users of Fabric, Accelerate and transformers would write them, and which of those a job uses."""

from lightning_ddp_guard.core.wording import Wording
from lightning_ddp_guard.frameworks.loop.callers import FABRIC, has_an_accelerator, is_called_from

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
    wrap_model="train what model, optimizer = fabric.setup(model, optimizer) returns",
    leave_sharding_off="call fabric.setup_dataloaders(loader, use_distributed_sampler=False)",
    sharder="fabric.setup_dataloaders",
    mesh="fabric.strategy.device_mesh",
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
    wrap_model="train what model, optimizer = accelerator.prepare(model, optimizer) returns",
    leave_sharding_off="keep this loader out of accelerator.prepare(...)",
    sharder="accelerator.prepare",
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
    wrap_model="train what self.accelerator.prepare(model) returns",
    leave_sharding_off="return the loader from get_train_dataloader without self.accelerator.prepare",
    sharder="transformers",
    call_the_wrapper="in compute_loss, call the model argument, and not self.model or model.module",
    share_decision="set control.should_training_stop from a value that all ranks share, such as a gathered metric",
    step="compute_loss",
    shared_values="self.accelerator.reduce",
    hidden_collectives="evaluate(), predict(), accelerator.gather or a forward pass of the wrapped model",
)

_BY_MODULE = {  # the more specific first
    "transformers.trainer.": TRANSFORMERS_WORDS,
    **dict.fromkeys(FABRIC, FABRIC_WORDS),
    "accelerate.": ACCELERATE_WORDS,
}


def words_of_the_caller(before: Wording) -> Wording:
    """Of the framework that this call comes through, if there is one."""
    otherwise = ACCELERATE_WORDS if has_an_accelerator() else before
    return next((words for package, words in _BY_MODULE.items() if is_called_from(package)), otherwise)
