"""BatchNorm on a few samples a rank, which are the same few in every epoch.

batchnorm:  each rank normalises by the statistics of its own samples.
order:      set_epoch never reaches the sampler, so no epoch is reshuffled.
"""

import digits
import jobs
import shards
from more_ranks import Classifier

import lightning_ddp_guard as guard

FAULTS, RANKS, EPOCHS = ("batchnorm", "order"), 4, 3
GLOBAL_BATCH = 16


class NormedClassifier(Classifier):
    def __init__(self, job):
        super().__init__(digits.network(batchnorm=True), lr=0.1)
        self.job = job
        if "batchnorm" not in job.faults:
            guard.SyncBatchNorm.convert_sync_batchnorm(self)

    def train_dataloader(self):
        job = self.job
        return shards.loader(digits.TRAIN, GLOBAL_BATCH // job.ranks, job.seed, "order" not in job.faults)


def run(job):
    trainer = job.trainer(use_distributed_sampler=False)
    model = NormedClassifier(job)
    trainer.fit(model)
    return digits.accuracy(model.net)


if __name__ == "__main__":
    print(f"held-out accuracy: {run(jobs.from_command_line(__doc__, FAULTS, RANKS, EPOCHS)):.1f}%")
