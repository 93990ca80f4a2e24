"""MoCo v3 style, with no queue: a query's negatives are the other keys of the batch, but only its own rank's.

The ranks stay identical, so no check of the running job can see it. Compare with one process:

    ddp-guard parity examples/local_negatives.py
"""

import jobs
import torch
import torch.nn.functional as F
from contrastive import FEATURES, TEMPERATURE, MomentumPair, TwoViews, neighbour_accuracy
from torch import nn
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard

FAULTS, RANKS, EPOCHS = ("negatives",), 4, 5
GLOBAL_BATCH = 64


class MoCoV3(MomentumPair):
    def __init__(self, gathered):
        super().__init__(lr=0.1)
        self.gathered = gathered
        self.predictor = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, FEATURES))

    def training_step(self, batch):
        views = torch.cat(batch)
        queries, keys = F.normalize(self.predictor(self.encoder(views))).chunk(2), self.keys(views).chunk(2)
        return (self.contrast(queries[0], keys[1]) + self.contrast(queries[1], keys[0])) / 2

    def contrast(self, queries, keys):
        own = torch.arange(len(queries), device=self.device)
        if self.gathered:
            keys, own = guard.gather(keys), own + self.global_rank * len(queries)
        return F.cross_entropy(queries @ keys.T / TEMPERATURE, own)


def run(job):
    trainer = job.trainer()
    model = MoCoV3(gathered="negatives" not in job.faults)
    trainer.fit(model, DataLoader(TwoViews(), GLOBAL_BATCH // job.ranks, shuffle=True))
    return neighbour_accuracy(model.encoder)


if __name__ == "__main__":
    print(f"nearest-neighbour accuracy: {run(jobs.from_command_line(__doc__, FAULTS, RANKS, EPOCHS)):.1f}%")
