"""MoCo on handwritten digits, on two CPU ranks: first with five faults planted, then with them fixed.

Exits 0 only if the guard finds those five and nothing else, and then has nothing against the corrected job.
"""

import sys

import jobs
import shards
from contrastive import TwoViews, neighbour_accuracy
from moco_queue import MoCo

import lightning_ddp_guard as guard

RANKS, EPOCHS, BATCH = 2, 3, 8
RECIPE_LR = 0.01  # for one device with this batch

# Each fault, the rule that must find it, and the change that fixes it.
PLANTED = {
    "order": ("repeated-epoch-order", "hand the DistributedSampler to the loader itself"),
    "metric": ("unsynced-metric", "self.log(..., sync_dist=True)"),
    "batchnorm": ("unsynced-batchnorm", "guard.SyncBatchNorm.convert_sync_batchnorm(model)"),
    "queue": ("ungathered-queue", "enqueue guard.gather(keys)"),
    "rate": ("unscaled-lr", "multiply the learning rate by the number of ranks"),
}


class DemoMoCo(MoCo):
    def __init__(self, job):
        lr = RECIPE_LR if "rate" in job.faults else RECIPE_LR * job.ranks
        super().__init__(lr, gathered="queue" not in job.faults, batchnorm=True)
        self.job = job
        if "batchnorm" not in job.faults:
            guard.SyncBatchNorm.convert_sync_batchnorm(self)

    def training_step(self, batch):
        loss = super().training_step(batch)
        synced = "metric" not in self.job.faults
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=BATCH, sync_dist=synced)
        return loss

    def train_dataloader(self):
        return shards.loader(TwoViews(), BATCH, self.job.seed, reseeded="order" not in self.job.faults)


def train(title, faults):
    print(f"\n=== {title} ===\n", flush=True)
    job = jobs.Job(faults, RANKS, EPOCHS)
    recipe = guard.LRScalingGuard(reference_lr=RECIPE_LR, reference_batch_size=BATCH, rule="linear")
    trainer = job.trainer(callbacks=[recipe], use_distributed_sampler=False)
    model = DemoMoCo(job)
    trainer.fit(model)
    print(f"nearest-neighbour accuracy: {neighbour_accuracy(model.encoder):.1f}%", flush=True)
    return job.alarms()


def main():
    found = train("MoCo on two ranks, with five faults planted", tuple(PLANTED))
    left = train("The same job, corrected", ())
    print("\n=== Result ===\n")
    for fault, (rule, fix) in PLANTED.items():
        print(f"{fault:10} {'found' if rule in found else 'MISSED':7} {rule:21} fix: {fix}")
    planted = {rule for rule, _ in PLANTED.values()}
    if found - planted:
        print(f"\nFound, but not planted: {', '.join(sorted(found - planted))}")
    print(f"\nThe corrected job fails: {', '.join(sorted(left))}" if left else "\nThe corrected job passes.")
    return 0 if found == planted and not left else 1


if __name__ == "__main__":
    sys.exit(main())
