"""Does a resumed run continue as the unbroken one does?"""

import time

import lightning.pytorch as pl
import pytest
import torch
from parity.kit import Model, classify, fit, network, points
from preflight.scripts import loud, third_answer, train
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Counting(Model):
    """A weight on the loss that warms up, beside values that differ after a resume and do no harm."""

    def __init__(self, saves):
        super().__init__()
        self.saves, self.seen, self.warm_steps, self.began = saves, 0, 0, time.time()

    def training_step(self, batch, batch_idx):
        self.seen, self.warm_steps = self.seen + len(batch[0]), self.warm_steps + 1
        return classify(self, batch) * self.warm_steps / 100

    def on_save_checkpoint(self, checkpoint):
        checkpoint["warm_steps"] = self.warm_steps if self.saves else 0

    def on_load_checkpoint(self, checkpoint):
        self.warm_steps = checkpoint["warm_steps"]


class Average(pl.Callback):
    def __init__(self, saves):
        self.saves, self.shadow = saves, {}

    def on_train_batch_end(self, trainer, module, *_):
        for name, weight in module.state_dict().items():
            self.shadow[name] = self.shadow.get(name, weight).lerp(weight, 0.1)

    def state_dict(self):
        return self.shadow if self.saves else {}

    def load_state_dict(self, state):
        self.shadow = state


class Decaying(Model):
    def __init__(self, saves):
        super().__init__()
        self.saves = saves

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        self.advance = schedule.step
        return ([optimizer], [schedule]) if self.saves else optimizer

    def on_train_batch_end(self, *_):
        if not self.saves:
            self.advance()


class CountingPasses(DistributedSampler):
    def __iter__(self):
        self.seed += 100
        return super().__iter__()


class Shuffling(Model):
    def __init__(self, saves):
        super().__init__()
        self.sampler = DistributedSampler if saves else CountingPasses

    def train_dataloader(self):
        return DataLoader(points(), 4, sampler=self.sampler(points()))


@pytest.mark.parametrize(
    ("job", "subject"),
    [
        (lambda saves: fit(Counting(saves)), "warm_steps"),
        (lambda saves: fit(Model(), callbacks=[Average(saves)]), "Average.shadow"),
        (lambda saves: fit(Decaying(saves)), "learning rate"),
        (lambda saves: pl.Trainer(devices=8, max_epochs=9).fit(Shuffling(saves)), "data order"),
    ],
    ids=["counter", "average", "rate", "order"],
)
def test_the_state_that_is_lost_is_named_and_saving_it_is_enough(job, subject):
    (finding,) = third_answer(lambda: job(saves=False)).findings
    assert (finding.rule, finding.severity) == ("resume-mismatch", "warning") and finding.subject.startswith(subject)
    assert third_answer(lambda: job(saves=True)).findings == []


def test_what_lightning_never_restores_is_a_note():
    loader = DataLoader(points(), 4, shuffle=True, num_workers=1)
    answer = third_answer(lambda: fit(Model(net=network(nn.Dropout())), loader))
    assert loud(answer.findings) == set() and answer.line.startswith("continues")
    assert {finding.subject for finding in answer.findings} == {"random streams", "data order"}


def test_a_plain_loop_is_skipped_with_the_reason():
    assert third_answer(train).marks == [
        ("resume-mismatch", "skipped", "only a Lightning Trainer's checkpoints can be driven")
    ]
