"""Training accuracy reads 1/N of the truth: a rank's own count is divided by the whole dataset's size."""

import digits
import jobs
import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

FAULTS, RANKS, EPOCHS = ("count",), 4, 3
GLOBAL_BATCH = 64


class Classifier(pl.LightningModule):
    def __init__(self, summed):
        super().__init__()
        self.summed, self.net = summed, digits.network()

    def on_train_epoch_start(self):
        self.correct = 0

    def training_step(self, batch):
        images, labels = batch
        logits = self.net(images)
        self.correct += int((logits.argmax(1) == labels).sum())
        return F.cross_entropy(logits, labels)

    def on_train_epoch_end(self):
        share = self.correct / len(digits.TRAIN)
        if self.summed:  # sync_dist alone would average the shares, which is still 1/N
            self.log("train_accuracy", share, sync_dist=True, reduce_fx="sum")
        else:
            self.log("train_accuracy", share)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def run(job):
    trainer = job.trainer()
    model = Classifier(summed="count" not in job.faults)
    trainer.fit(model, DataLoader(digits.TRAIN, GLOBAL_BATCH // job.ranks, shuffle=True))
    return 100 * float(trainer.callback_metrics["train_accuracy"])


if __name__ == "__main__":
    print(f"logged training accuracy: {run(jobs.from_command_line(__doc__, FAULTS, RANKS, EPOCHS)):.1f}%")
