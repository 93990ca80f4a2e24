"""What MoCo v2 and v3 share: two views of a digit, a momentum encoder, and a score for the features."""

import copy

import digits
import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

FEATURES = 32
TEMPERATURE = 0.2


def view(image, generator=None):
    """The digit, moved by up to a pixel each way, with some noise."""
    top, left = torch.randint(3, (2,), generator=generator).tolist()
    moved = F.pad(image.view(8, 8), (1, 1, 1, 1))[top : top + 8, left : left + 8]
    return moved.flatten() + 0.1 * torch.randn(64, generator=generator)


class TwoViews(Dataset):
    images = digits.TRAIN.tensors[0]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return view(self.images[index]), view(self.images[index])


class MomentumPair(pl.LightningModule):
    """An encoder of queries, and its moving average, which encodes the keys."""

    def __init__(self, lr, batchnorm=False):
        super().__init__()
        self.lr = lr
        self.encoder = digits.network(FEATURES, batchnorm)
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    @torch.no_grad()
    def keys(self, images):
        for average, weight in zip(self.key_encoder.parameters(), self.encoder.parameters()):
            average.lerp_(weight, 0.01)
        return F.normalize(self.key_encoder(images))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.9)


@torch.no_grad()
def neighbour_accuracy(encoder):
    """How often a view of a held-out digit is nearest to a training digit of its class, in percent."""
    (known, known_labels), (images, labels) = digits.TRAIN.tensors, digits.HELD_OUT.tensors
    generator = torch.Generator().manual_seed(0)
    views = torch.stack([view(image, generator) for image in images])
    similarity = F.normalize(encoder.eval()(views)) @ F.normalize(encoder(known)).T
    return 100 * (known_labels[similarity.argmax(1)] == labels).float().mean().item()
