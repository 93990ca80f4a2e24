"""Frames with different numbers of patches, a few patches to each backward pass, accumulated by hand.

sync:    ranks run different numbers of passes, so all of them skip DDP's all-reduce, the last one too.
weight:  each rank averages over its own patches, so a patch of a small frame counts for more.
"""

import itertools
from contextlib import nullcontext

import digits
import jobs
import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard

FAULTS, RANKS, EPOCHS = ("sync", "weight"), 4, 3
FRAMES_A_STEP = 8
PATCHES_A_PASS = 8


def frames():
    """160 frames of 1 to 15 patches. A patch is one digit."""
    sizes = list(itertools.islice(itertools.cycle((1, 3, 13, 15)), 160))
    return list(zip(*(tensor.split(sizes) for tensor in digits.TRAIN.tensors)))


def join(batch):
    return [torch.cat(column) for column in zip(*batch)]


class PatchClassifier(pl.LightningModule):
    def __init__(self, synced, evenly_weighted):
        super().__init__()
        self.automatic_optimization = False
        self.synced, self.evenly_weighted, self.net = synced, evenly_weighted, digits.network()

    def training_step(self, batch):
        patches = torch.tensor(float(len(batch[0])), device=self.device)
        if self.evenly_weighted:
            patches = guard.gather(patches).mean()  # the mean, because DDP divides by the number of ranks
        passes = list(zip(*(tensor.split(PATCHES_A_PASS) for tensor in batch)))
        self.optimizers().zero_grad()
        for number, (images, labels) in enumerate(passes, 1):
            sync = self.synced and number == len(passes)
            with nullcontext() if sync else self.trainer.strategy.block_backward_sync():
                self.manual_backward(F.cross_entropy(self.net(images), labels, reduction="sum") / patches)
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def run(job):
    trainer = job.trainer()
    model = PatchClassifier(synced="sync" not in job.faults, evenly_weighted="weight" not in job.faults)
    trainer.fit(model, DataLoader(frames(), FRAMES_A_STEP // job.ranks, shuffle=True, collate_fn=join))
    return digits.accuracy(model.net)


if __name__ == "__main__":
    print(f"held-out accuracy: {run(jobs.from_command_line(__doc__, FAULTS, RANKS, EPOCHS)):.1f}%")
