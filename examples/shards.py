"""A rank's training loader, with or without the fault of a sampler that is never reseeded."""

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class FullBatches:
    """A home-made batch sampler. Lightning looks for `.sampler` to call `set_epoch`, and this has none."""

    def __init__(self, shard, batch_size):
        self.batches = BatchSampler(shard, batch_size, drop_last=True)

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def loader(dataset, batch_size, seed, reseeded):
    """For `train_dataloader()`, under `Trainer(use_distributed_sampler=False)`."""
    shard = DistributedSampler(dataset, seed=seed)
    if reseeded:
        return DataLoader(dataset, batch_size, sampler=shard, drop_last=True)
    return DataLoader(dataset, batch_sampler=FullBatches(shard, batch_size))
