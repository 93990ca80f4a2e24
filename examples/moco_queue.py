"""MoCo v2 with a queue that takes each rank's own keys.

DDP copies rank 0's buffers over the others at every forward, so the other ranks' keys are thrown away.
"""

import jobs
import torch
import torch.nn.functional as F
from contrastive import FEATURES, TEMPERATURE, MomentumPair, TwoViews, neighbour_accuracy
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard

FAULTS, RANKS, EPOCHS = ("queue",), 4, 5
GLOBAL_BATCH = 64
QUEUE = 512


class MoCo(MomentumPair):
    def __init__(self, lr, gathered, batchnorm=False):
        super().__init__(lr, batchnorm)
        self.gathered = gathered
        self.register_buffer("queue", F.normalize(torch.randn(QUEUE, FEATURES)))
        self.register_buffer("pointer", torch.tensor(0))

    def training_step(self, batch):
        queries, keys = F.normalize(self.encoder(batch[0])), self.keys(batch[1])
        positive = (queries * keys).sum(1, keepdim=True)
        logits = torch.cat([positive, queries @ self.queue.clone().T], dim=1) / TEMPERATURE
        self.enqueue(guard.gather(keys) if self.gathered else keys)
        return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))

    def enqueue(self, keys):
        start = int(self.pointer)
        self.queue[start : start + len(keys)] = keys
        self.pointer.fill_((start + len(keys)) % QUEUE)


def run(job):
    trainer = job.trainer()
    model = MoCo(lr=0.01, gathered="queue" not in job.faults)
    trainer.fit(model, DataLoader(TwoViews(), GLOBAL_BATCH // job.ranks, shuffle=True))
    return neighbour_accuracy(model.encoder)


if __name__ == "__main__":
    print(f"nearest-neighbour accuracy: {run(jobs.from_command_line(__doc__, FAULTS, RANKS, EPOCHS)):.1f}%")
