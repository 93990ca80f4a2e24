"""ResNet-18 at 224 px for 90 epochs of ImageNet's length, as a `plain` loop or with a `trainer`."""

import sys

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.models import resnet18

BATCH, EPOCHS = 16, 90


class Images(Dataset):
    def __init__(self, first, size):
        self.first, self.size = first, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.randn(3, 224, 224, generator=torch.Generator().manual_seed(self.first + index)), index % 10


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = resnet18().network

    def forward(self, images, labels):
        return F.cross_entropy(self.network(images.cuda()), labels.cuda())

    def training_step(self, batch):
        return self(*batch)

    def validation_step(self, batch):
        self.log("val_loss", self(*batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def plain(model, train, held_out):
    dist.init_process_group("nccl")
    optimizer, model = model.configure_optimizers(), torch.nn.parallel.DistributedDataParallel(model.cuda())
    train, held_out = (DataLoader(data, BATCH, sampler=DistributedSampler(data)) for data in (train, held_out))
    for epoch in range(EPOCHS):
        train.sampler.set_epoch(epoch)
        for batch in train:
            optimizer.zero_grad()
            model.train()(*batch).backward()
            optimizer.step()
        with torch.no_grad():
            losses = torch.stack([model.eval()(*batch) for batch in held_out])
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        print(f"val_loss {losses.mean():.4f}")


def trainer(model, train, held_out):
    loaders = DataLoader(train, BATCH, shuffle=True), DataLoader(held_out, BATCH)
    pl.Trainer(accelerator="gpu", devices=8, max_epochs=EPOCHS, precision="16-mixed").fit(model, *loaders)


{"plain": plain, "trainer": trainer}[sys.argv[1]](Classifier(), Images(0, 1_281_167), Images(2_000_000, 50_000))
