"""More ranks, the same learning rate and epochs: N ranks take 1/N of the steps, and accuracy falls.

--fixed scales the learning rate linearly, as the unscaled-lr finding advises. Without it, the script goes on to a
second run that follows the gain that the first one measured: another learning rate, and more epochs.
"""

import digits
import jobs
import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard

FAULTS, RANKS, EPOCHS = ("rate",), 8, 3
LR, BATCH = 0.1, 16  # the recipe for one device


class Classifier(pl.LightningModule):
    def __init__(self, net, lr):
        super().__init__()
        self.net, self.lr = net, lr

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        if self.lr <= 4 * LR:  # beyond that, the finding advises a warm-up
            return optimizer
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=LR / self.lr, total_iters=5)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def train(job, lr, rule, **length):
    recipe = guard.LRScalingGuard(reference_lr=LR, reference_batch_size=BATCH, rule=rule)
    # Eight ranks take 30 steps in all, and the noise estimate needs six audited ones.
    trainer = job.trainer(every_n_steps=2, callbacks=[recipe], **length)
    model = Classifier(digits.network(), lr)
    trainer.fit(model, DataLoader(digits.TRAIN, BATCH, shuffle=True))
    return digits.accuracy(model.net)


def run(job):
    return train(job, LR if "rate" in job.faults else LR * job.ranks, "linear")


def run_with_gain(job, gain):
    """A step is worth `gain` one-device steps: take 1/gain as many, each `gain` times as large."""
    steps = round(job.epochs * len(digits.TRAIN) / BATCH / gain)
    return train(job, LR * gain, lambda _: gain, max_epochs=-1, max_steps=steps)


if __name__ == "__main__":
    job = jobs.from_command_line(__doc__, FAULTS, RANKS, EPOCHS)
    print(f"held-out accuracy: {run(job):.1f}%", flush=True)
    if job.faults and "scaling" in job.report():
        gain = job.report()["scaling"]["gain"]
        advised = jobs.Job((), job.ranks, job.epochs, job.seed, job.report_dir / "with-gain")
        print(f"with the measured gain of {gain:.2f}: {run_with_gain(advised, gain):.1f}%")
