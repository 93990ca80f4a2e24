"""The jobs that are timed."""

import os
import tempfile

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Made(Dataset):
    """Any number of distinct samples, at next to no cost."""

    def __init__(self, size, shape):
        self.size, self.shape = size, shape

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.__getitems__([index])

    def __getitems__(self, indices):
        draws = torch.Generator().manual_seed(indices[0])
        return torch.randn(len(indices), *self.shape, generator=draws), torch.tensor(indices) % 10


class Job(pl.LightningModule):
    def __init__(self, network, shape, batch, samples=100_000):
        super().__init__()
        self.network, self.batch, self.data = network, batch, Made(samples, shape)

    def train_dataloader(self):
        return DataLoader(self.data, self.batch, shuffle=True, collate_fn=tuple)

    def training_step(self, batch, index):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.main(x) + self.skip(x))


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    return Job(nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head), (3, 32, 32), 4)


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    return Job(nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 128, 10)), (32, 128), 12)


def tiny(batch=8, samples=100_000):
    return Job(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 10)), (8,), batch, samples)


def one_gigabyte():
    return Job(nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(60))), (2048,), 2)


def large_attribute():
    job = tiny()
    job.masks = torch.full((200_000_000,), int(os.environ["LOCAL_RANK"]), dtype=torch.uint8)
    return job


def large_queue():
    def enqueue(_, inputs):
        job.queue[8 * job.global_step :][:8] = inputs[0].repeat(1, 16)

    job = tiny()
    job.register_buffer("queue", torch.ones(2_000_000, 128))
    job.network.register_forward_pre_hook(enqueue)
    return job


def memory_mapped():
    job = tiny(samples=1_000_000)
    with tempfile.TemporaryFile() as file:
        job.data.images = np.asarray(np.memmap(file, np.uint8, "w+", shape=(1_000_000, 4000)))
    return job


def million_files():
    job = tiny(samples=1_000_000)
    job.data.samples = [(f"train/n{index % 1000:08}/{index}.jpg", index % 1000) for index in range(1_000_000)]
    return job


class Validated(Job):
    def __init__(self):
        super().__init__(tiny().network, (8,), 8, samples=32)

    def val_dataloader(self):
        return DataLoader(Made(16, (8,)), self.batch, collate_fn=tuple)

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), sync_dist=True, batch_size=self.batch)


class ManyOptimizers(Job):
    def __init__(self, count=500):
        super().__init__(nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(count))), (10,), 8)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=1e-3) for layer in self.network]
