"""The data that all examples train on, and a small network for it.

1,797 handwritten digits of 8 x 8 pixels: the test set of UCI's Optical Recognition of Handwritten Digits, by
E. Alpaydin and C. Kaynak (1998), as it ships with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def _split():
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    # 1,280 divides by every global batch that the examples use, so no sampler pads.
    return TensorDataset(images[:1280], labels[:1280]), TensorDataset(images[1280:], labels[1280:])


TRAIN, HELD_OUT = _split()


def network(outputs=10, batchnorm=False):
    norm = [nn.BatchNorm1d(128)] if batchnorm else []
    return nn.Sequential(nn.Linear(64, 128), *norm, nn.ReLU(), nn.Linear(128, outputs))


@torch.no_grad()
def accuracy(classifier):
    """On the held-out digits, in percent."""
    images, labels = HELD_OUT.tensors
    return 100 * (classifier.eval()(images).argmax(1) == labels).float().mean().item()
