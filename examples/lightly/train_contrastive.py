"""MoCo and SimCLR from lightly's parts, on two ranks, under the guard. Needs `pip install lightly`.

python train_contrastive.py moco                       # stopped: ungathered-queue
python train_contrastive.py moco --gather              # finishes
ddp-guard parity train_contrastive.py simclr           # mismatch: batch-coupled-loss
ddp-guard parity train_contrastive.py simclr --gather  # match
"""

import argparse
import copy

import pytorch_lightning as pl
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import MoCoProjectionHead, SimCLRProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_ddp_guard  # noqa: F401  (registers "ddp_guard")


def backbone() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.AvgPool2d(3), nn.Flatten())


class MoCo(pl.LightningModule):
    def __init__(self, gather: bool) -> None:
        super().__init__()
        self.encoder = nn.Sequential(backbone(), MoCoProjectionHead(32, 32, 16))
        self.key_encoder = copy.deepcopy(self.encoder)
        deactivate_requires_grad(self.key_encoder)
        self.criterion = NTXentLoss(memory_bank_size=(128, 16), gather_distributed=gather)

    def training_step(self, views: list[Tensor]) -> Tensor:
        update_momentum(self.encoder, self.key_encoder, m=0.99)
        return self.criterion(self.encoder(views[0]), self.key_encoder(views[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.encoder.parameters(), lr=0.06)


class SimCLR(pl.LightningModule):
    def __init__(self, gather: bool) -> None:
        super().__init__()
        self.encoder = nn.Sequential(backbone(), SimCLRProjectionHead(32, 32, 16, batch_norm=False))
        self.criterion = NTXentLoss(gather_distributed=gather)

    def training_step(self, views: list[Tensor]) -> Tensor:
        return self.criterion(*map(self.encoder, views))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.06)


def noisy_views() -> DataLoader:
    """Two views of each of 128 random images, so that there is nothing to download."""
    images, jitter = torch.randn(2, 128, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(images, images + 0.1 * jitter), batch_size=16, shuffle=True)


def fit(model: pl.LightningModule) -> None:
    trainer = pl.Trainer(
        strategy="ddp_guard", devices=2, max_epochs=2, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model, noisy_views())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=["moco", "simclr"])
    parser.add_argument("--gather", action="store_true", help="pass gather_distributed=True to the loss")
    arguments = parser.parse_args()
    pl.seed_everything(0)
    fit({"moco": MoCo, "simclr": SimCLR}[arguments.method](arguments.gather))
