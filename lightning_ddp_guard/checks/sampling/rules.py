from lightning_ddp_guard.core.rule import Rule

FAMILY = "SamplerGuard"


class RepeatedEpochOrder(Rule, family=FAMILY, repairable=True):
    """Training data comes in the same order again.

    An error when data that is set to shuffle by epoch repeats its order. Lightning calls `set_epoch` on
    `loader.sampler` and `loader.batch_sampler.sampler` only: not on a batch sampler itself, a sampler inside
    a wrapper, or a dataset; and persistent workers keep a stale dataset. A warning when a resume replays an
    earlier epoch, which loader workers bring about, or when it is unclear whether shuffling was meant. A note
    for an order that is fixed on purpose.

    It samples: the first 8 batches of each epoch are compared with the last epoch's, by index, or by content
    for streams. Unless an epoch counter is seen to stand still, it waits until a shuffle would repeat by
    chance less than once in 100,000 times.

    Fix: call `set_epoch(self.current_epoch)` on the object that the finding names, in `on_train_epoch_start`.

    The repair calls `set_epoch` on every sampler, batch sampler, stream and self-shuffling dataset in the chain,
    restarts persistent workers whose dataset changed, and remakes the first iterator after a resume. It leaves
    an object alone once the job has called `set_epoch` on it during training.
    """


class ResumeReplaysData(Rule, family=FAMILY, repairable=True, needs_trainer=True, formerly=("repeated-epoch-order",)):
    """A resume in the middle of an epoch trains on its first batches again.

    A warning. Lightning restores the count of batches and starts the loader anew, so the epoch's start comes twice
    and its end never; a stream that is resumed often never gets past its start. torch's own samplers always do that.
    Any other loader is judged by its first batch, against the one that the checkpoint's epoch began with. Loaders
    that keep their place, and drawing with replacement, are fine.

    Fix: resume from the end of an epoch, or use a loader with `state_dict` and `load_state_dict`.

    The repair passes over the batches that are done: by index, without loading them, or for a stream by loading
    and dropping them. It acts only where the loader draws the order that it had, so not after a change of seed,
    batch size or number of ranks.
    """


class DuplicatedData(Rule, family=FAMILY):
    """Ranks, or loader workers, get the same samples.

    An error for ranks: N devices then do the work of one. It happens with an `IterableDataset` that ignores
    the rank, and with `use_distributed_sampler=False` and no sampler. A warning for workers of one loader,
    and in `predict`. In validation and `test` it is a note, or a warning if a logged key is summed over the ranks.

    It samples the first 64 samples of the first three epochs, and compares them leaf by leaf, leaving out
    constant leaves. Most ranks must match on at least 8 different samples in the same places. Under random
    augmentation, indices and labels stand in for the contents.

    Fix: shard a stream by rank and by `torch.utils.data.get_worker_info()`; give a map-style dataset a
    `DistributedSampler`, or leave Lightning's injection on.
    """


class OverlappingShards(Rule, family=FAMILY, repairable=True):
    """The ranks' shards overlap, so other samples are missed.

    A warning. Ranks disagree on the permutation (`seed_everything(seed + rank)`, a wrapped sampler drawing from
    generators that differ) or on what an index means (an unsorted file listing). Padding, drawing with
    replacement, repeated augmentation and a separate dataset on each rank are fine.

    It samples up to 512 samples a rank and epoch, chosen by index. Honest duplicates fall within a rank as
    readily as across ranks, and these fall only across; it fires when that split has a chance below 1 in
    10 million, which over a run's looks is a false alarm in under 1 in 100,000 runs. Differing seeds, or
    listings that hold the same items in another order, need no statistics.

    Fix: use one seed on all ranks, and sort listings. The repair gives every `DistributedSampler` rank 0's
    seed, and lets a wrapped sampler draw from a stream that all ranks share. It does not reorder datasets.
    """


class MismatchedDataset(Rule, family=FAMILY, formerly=("overlapping-shards",)):
    """The ranks shard datasets of different lengths.

    A warning; an error where that gives them different numbers of training batches, and a note if the repair of
    `uneven-batches` evens those out. A `DistributedSampler` permutes by length, so one file fewer on one node gives
    that rank another order altogether, and a quarter of the samples come twice while others never come. Ranks that
    hold separate data are not meant; see `dropped-samples`.

    Fix: build the same dataset on every rank. Wait for downloads and copies before listing files, or share a
    manifest, and filter with nothing that belongs to one rank.
    """


class MismatchedBatches(Rule, family=FAMILY):
    """Tensor-parallel peers get different inputs.

    An error. Each peer holds a part of a layer, and their partial results are added up, so the sum means nothing
    unless all were given the same input. torch takes that for granted. It happens with a sampler that deals to every
    rank, and with augmentation or masking from generators that differ between peers.

    What is compared is the first tensor of an audited step that a layer takes to be replicated, so a step that
    broadcasts its batch, or declares it sharded, is fine. In a compiled model the batches themselves are compared.

    Fix: shard the data, and seed what is random, by the rank along the data-parallel dimension alone.
    """


class DroppedSamples(Rule, family=FAMILY):
    """Samples reach no rank: they are sharded twice, or an evaluation drops them.

    A warning when the user's sampler, or a dataset that was cut by rank, gives each rank its own share and
    Lightning's injected sampler, or `accelerator.prepare`, then keeps 1/N of that. Also when the `drop_last` of a
    loader or a sampler leaves samples of a map-style dataset out of an evaluation. Batch limits, and `drop_last` in
    training, are fine.

    Fix: shard once. Leave it to the framework, or switch its sharding off, as with `use_distributed_sampler=False`.
    Evaluate with `drop_last=False`.
    """


class OverriddenSampler(Rule, family=FAMILY, needs_trainer=True):
    """Lightning's injected sampler changed what the loader delivers.

    A warning when it changes which samples come, or the batch size; a note when only their order. Lightning
    replaces any `RandomSampler` or `SequentialSampler`, subclasses too, always shuffles training data, and
    drops a plain `BatchSampler` that was built in `train_dataloader()`, which leaves a batch size of 1. Any other
    sampler is wrapped, and the wrapper shuffles what it yields, which undoes a curriculum or buckets by length.

    Fix: derive a custom sampler from `torch.utils.data.Sampler`, which is wrapped and not replaced. Pass
    `batch_size` and `sampler` to the loader in place of a plain `BatchSampler`.
    """


class SplitLeak(Rule, family=FAMILY):
    """One rank validates on what another trains on.

    An error when the ranks split the data differently, as an unseeded `random_split` does; a note when the
    two sets overlap in the same way on all ranks. Items are known by their file names, rows or indices, for
    `Subset`, `ConcatDataset`, lists, tensors, data frames, Hugging Face datasets, and datasets that hold or wrap
    such, also where training and validation each build their own. It looks for 64 to 2,048 validation
    items among up to 8,192 training items, which shows a leak in sets of up to about a million. Memory-mapped
    data is not read. Where only indices are known, it is a warning.

    Fix: split with a fixed generator, `random_split(data, sizes, torch.Generator().manual_seed(0))`,
    and sort any listing first.
    """


class SharedRandomness(Rule, family=FAMILY, repairable=True, only_when_named=True):
    """Ranks draw the same noise, dropout masks or augmentation.

    A note, when a step or a loader draws from a generator that is in the same state on all ranks. It matters
    most for diffusion timesteps and GAN noise, where N ranks see one rank's worth of draws. A warning when
    the ranks therefore generate the same output: in the first 2 steps of a validation, `test` or `predict`, or in
    the hooks at its start or end. In a validation's hooks that is a note, unless the output is gathered.

    Fix: call `torch.manual_seed(seed + self.global_rank)` in `on_train_start`, and use
    `seed_everything(seed, workers=True)`. Never `seed_everything(seed + rank)`: that breaks the sharding.

    The repair runs only when named in `fix`, because some jobs branch on the shared seed. It gives each rank
    a reproducible stream of its own, while samplers, `train_dataloader`, `val_dataloader`, and a stream's
    workers and first batch keep the shared one.
    """
