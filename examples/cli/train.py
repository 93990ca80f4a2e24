"""The guard from LightningCLI. Needs `pip install "jsonargparse[signatures]"`.

python train.py fit --config by_name.yaml
python train.py fit --config by_class_path.yaml
python train.py fit --config callbacks.yaml
python train.py fit --config callbacks.yaml --model.lr 0.05    # stopped: unscaled-lr
python train.py fit --config by_class_path.yaml --print_config
"""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import ArgsType, LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import lightning_ddp_guard  # noqa: F401  (only `strategy: ddp_guard` needs this; a class_path does not)


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 0.1, batch_size: int = 16) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.cross_entropy(self.layer(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)

    def train_dataloader(self) -> DataLoader:
        points = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
        data = TensorDataset(points, (points[:, 0] > 0).long())
        return DataLoader(data, batch_size=self.hparams.batch_size, shuffle=True)


def main(args: ArgsType = None) -> LightningCLI:
    defaults = {"max_epochs": 2, "enable_checkpointing": False, "enable_progress_bar": False}
    return LightningCLI(Classifier, trainer_defaults=defaults, seed_everything_default=0, args=args)


if __name__ == "__main__":
    main()
