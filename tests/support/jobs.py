"""Small jobs to plant faults in."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import lightning_ddp_guard as guard
from support.ranks import rank, world

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
FIX = {"guarded": {"fix": True}}


def generator(seed):
    return torch.Generator().manual_seed(seed)


class Rows(Dataset):
    """Items are (features, label, id)."""

    def __init__(self, size=96, first=0):
        self.features = torch.randn(size, 6, generator=generator(first + 11))
        self.labels = self.features[:, :4].argmax(1)
        self.first = first

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index], self.labels[index], self.first + int(index)


class Feed(IterableDataset):
    """A stream that shuffles anew on each pass."""

    def __init__(self, size=96, first=0, by_rank=True, by_worker=True):
        self.rows, self.by_rank, self.by_worker, self.passes = Rows(size, first), by_rank, by_worker, 0

    def order(self):
        self.passes += 1
        return torch.randperm(len(self.rows), generator=generator(self.passes)).tolist()

    def __iter__(self):
        order = self.order()[rank() :: world()] if self.by_rank else self.order()
        if self.by_worker and (worker := get_worker_info()):
            order = order[worker.id :: worker.num_workers]
        return (self.rows[index] for index in order)


class EpochFeed(Feed):
    def __init__(self):
        super().__init__()
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return torch.randperm(96, generator=generator(self.epoch)).tolist()


def shuffled(size=96, batch=8, **options):
    return DataLoader(Rows(size), batch, shuffle=True, **options)


def held_out(size=32, batch=8, **options):
    return DataLoader(Rows(size, first=5000), batch, **options)


class Classifier(pl.LightningModule):
    def __init__(self, middle=None, lr=0.05):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 12), middle or nn.Identity(), nn.Tanh())
        self.head = nn.Linear(12, 4)
        self.lr = lr
        self.seen = {}

    def forward(self, features):
        return self.head(self.body(features))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, index):
        self.seen.setdefault(self.current_epoch, []).extend(batch[2].tolist())
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.parameters()]).tolist()


class Validating(Classifier):
    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    test_step = validation_step


class Manual(Classifier):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False


class Scheduled(Classifier):
    """`make(optimizer)` gives a scheduler, which steps with the optimizer."""

    def __init__(self, make, *args):
        super().__init__(*args)
        self.make = make

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.make(optimizer), "interval": "step"}]


def evaluating(step=None, end=None, **metrics):
    """`step(model, batch)` and `end(model)` serve validation and test."""

    class Model(Classifier):
        def validation_step(self, batch, index, dataloader_idx=0):
            self.seen.setdefault(f"val{dataloader_idx}", []).extend(batch[2].tolist())
            if step:
                step(self, batch)

        def on_validation_epoch_end(self):
            if end:
                end(self)

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    model = Model()
    for name, metric in metrics.items():
        setattr(model, name, metric)
    return model


def make_trainer(guarded=None, stock=False, **options):
    """`guarded` holds the strategy's arguments."""
    strategy = (pl.strategies.DDPStrategy if stock else guard.DDPGuardStrategy)(**guarded or {})
    return pl.Trainer(**QUIET | {"devices": world(), "max_epochs": 2, "strategy": strategy} | options)


def fit(model, train=None, val=None, ckpt_path=None, **options):
    trainer = make_trainer(**options)
    trainer.fit(model, shuffled() if train is None else train, val, ckpt_path=ckpt_path)
    return trainer


def trained(model, *loaders, **options):
    """Fit, and return what a test needs to see of the model."""
    trainer = fit(model, *loaders, **options)
    return {
        "weights": model.weights(),
        "seen": model.seen,
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "logged": {name: float(value) for name, value in trainer.callback_metrics.items()},
    }
