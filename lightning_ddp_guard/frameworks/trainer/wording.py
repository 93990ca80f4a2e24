"""Fixes as a Trainer's user would write them."""

from lightning_ddp_guard.core.wording import Wording

TRAINER_WORDS = Wording(
    set_epoch="call set_epoch(self.current_epoch) on the {} in on_train_epoch_start",
    set_epoch_on_resume="call set_epoch(self.trainer.current_epoch) on your own sampler or dataset"
    " in train_dataloader()",
    shard_loader="leave use_distributed_sampler on, or give the loader a DistributedSampler",
    one_seed="call seed_everything with one seed on every rank, never seed + rank",
    seed_steps="call torch.manual_seed(seed + self.global_rank) in on_train_start",
    seed_workers="call seed_everything(seed, workers=True)",
    limit_batches="set Trainer(limit_train_batches={})",
    sync_batchnorm="pass Trainer(sync_batchnorm=True)",
    find_unused="pass find_unused_parameters=True to the strategy",
    register_parameters="make them parameters of the LightningModule in __init__ or setup(), trained in training_step",
    call_the_wrapper="run the forward pass of that step through the DDP wrapper, self.trainer.strategy.model(...), and"
    " not through the module itself",
    share_decision="decide together: run stop = self.trainer.strategy.reduce_boolean_decision(stop, all=False)",
    rescale_mean="call mean.rescale(optimizer, self.trainer.accumulate_grad_batches) in on_before_optimizer_step",
    leave_sharding_off="pass Trainer(use_distributed_sampler=False)",
    sharder="Lightning's injected sampler",
    reference="LRScalingGuard(reference_lr=..., reference_batch_size=...)",
    step="training_step",
    mesh="self.device_mesh",
    shared_values="sync_dist=True, self.all_gather",
    hidden_collectives="self.all_gather, sync_dist=True, compute(), save_checkpoint or log_dir",
)
