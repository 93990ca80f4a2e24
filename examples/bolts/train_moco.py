"""lightning-bolts' MoCo v2 on two ranks, under the guard. Needs the `bolts` extra.

    python train_moco.py                        # gathers its keys, and finishes
    python train_moco.py --strategy ddp_fork    # does not, and is stopped

`Moco_v2` gathers only under a `DDPStrategy`. Lightning 1.9's spawn and fork strategies, its default for
several devices, are not one.
"""

import argparse

import pytorch_lightning as pl
import torch
from pl_bolts.models.self_supervised import Moco_v2
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard


class NoisyViews(pl.LightningDataModule):
    """Two views of each of 48 random images, so that there is nothing to download."""

    name = "noise"  # Moco_v2 reads it

    def train_dataloader(self) -> DataLoader:
        noise = torch.randn(2, 48, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        samples = [((image, image + 0.1 * jitter), 0) for image, jitter in zip(*noise)]
        return DataLoader(samples, batch_size=8, shuffle=True)


def train(strategy: str) -> None:
    if not torch.cuda.is_available():
        torch.Tensor.cuda = lambda self: self  # Moco_v2 calls .cuda() on its shuffled indices
    pl.seed_everything(0)
    trainer = pl.Trainer(
        strategy=strategy,
        callbacks=[guard.DDPGuard()],  # "ddp_guard" needs none; a stock strategy does
        accelerator="auto",
        devices=2,
        max_epochs=2,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Moco_v2(emb_dim=16, num_negatives=128), datamodule=NoisyViews())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="ddp_guard")
    train(parser.parse_args().strategy)
