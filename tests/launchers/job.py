"""A job that never imports the guard. Its arguments: the strategy, "healthy" or "faulty", and the nodes."""

import sys

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    def __init__(self, faulty: bool):
        super().__init__()
        self.faulty = faulty
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        self.log("mean", batch.mean(), on_step=False, on_epoch=True, sync_dist=not self.faulty)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        # On a second node, the faulty job also has another rate.
        return torch.optim.SGD(self.parameters(), lr=0.01 * (1 + self.faulty * self.trainer.node_rank))

    def train_dataloader(self):
        return DataLoader(torch.randn(64, 4, generator=torch.Generator().manual_seed(0)), batch_size=4)


def trainer_for(strategy, **options):
    defaults = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "logger": False}
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(strategy=strategy, **defaults | quiet | options)


if __name__ == "__main__":
    strategy, health, nodes = sys.argv[1:]
    trainer_for(strategy, num_nodes=int(nodes)).fit(Model(health == "faulty"))
    print(f"finished; guard imported: {'lightning_ddp_guard' in sys.modules}", flush=True)
