from collections.abc import Mapping, Sequence

from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.rule import Rule

FAMILY = "SamplerGuard"
ONE_SEED = "call seed_everything with one seed on every rank, never seed + rank"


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


class DuplicatedData(Rule, family=FAMILY):
    """Ranks, or loader workers, get the same samples.

    An error for ranks: N devices then do the work of one. It happens with an `IterableDataset` that ignores
    the rank, and with `use_distributed_sampler=False` and no sampler. A warning for workers of one loader.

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


class DroppedSamples(Rule, family=FAMILY, needs_trainer=True):
    """Data that is already sharded is sharded again.

    A warning when the user's sampler, or a dataset that was cut by rank, gives each rank its own share and
    Lightning's injected sampler then keeps 1/N of that. Batch limits and `drop_last` are fine.

    Fix: pass `Trainer(use_distributed_sampler=False)`, or leave the sharding to Lightning.
    """


class OverriddenSampler(Rule, family=FAMILY, needs_trainer=True):
    """Lightning's injected sampler changed what the loader delivers.

    A warning when it changes which samples come, or the batch size; a note when only their order. Lightning
    replaces any `RandomSampler` or `SequentialSampler`, subclasses too, always shuffles training data, and
    drops a plain `BatchSampler` that was built in `train_dataloader()`, which leaves a batch size of 1.

    Fix: derive a custom sampler from `torch.utils.data.Sampler`, which is wrapped and not replaced. Pass
    `batch_size` and `sampler` to the loader in place of a plain `BatchSampler`.
    """


class SplitLeak(Rule, family=FAMILY):
    """One rank validates on what another trains on.

    An error when the ranks split the data differently, as an unseeded `random_split` does; a note when the
    two sets overlap in the same way on all ranks. Items are known by their file names, rows or indices, for
    `Subset`, `ConcatDataset`, lists, tensors and datasets that hold such. It looks for 64 to 2,048 validation
    items among up to 8,192 training items, which shows a leak in sets of up to about a million. Memory-mapped
    data is not read. Where only indices are known, it is a warning.

    Fix: split with a fixed generator, `random_split(data, sizes, torch.Generator().manual_seed(0))`,
    and sort any listing first.
    """


class SharedRandomness(Rule, family=FAMILY, repairable=True, only_when_named=True):
    """Ranks draw the same noise, dropout masks or augmentation.

    A note, when a step or a loader draws from a generator that is in the same state on all ranks. It matters
    most for diffusion timesteps and GAN noise, where N ranks see one rank's worth of draws.

    Fix: call `torch.manual_seed(seed + self.global_rank)` in `on_train_start`, and use
    `seed_everything(seed, workers=True)`. Never `seed_everything(seed + rank)`: that breaks the sharding.

    The repair runs only when named in `fix`, because some jobs branch on the shared seed. It gives each rank
    a reproducible stream of its own, while samplers, `train_dataloader`, `val_dataloader`, and a stream's
    workers and first batch keep the shared one.
    """


def repeated_order(
    severity: Severity, loader: str, epoch: int, culprit: str, why: str, where: Sequence[int]
) -> Finding:
    fix = {
        "stale": f"call set_epoch(self.current_epoch) on the {culprit} in on_train_epoch_start, or pass"
        ' fix=["repeated-epoch-order"]',
        "workers": f"persistent workers keep their old copy of the {culprit}: pass persistent_workers=False, or"
        ' fix=["repeated-epoch-order"]',
        "fixed": "nothing, if that is meant; otherwise shuffle with a seed that includes the epoch",
    }.get(
        why,
        f"make the {culprit} shuffle with a seed that includes the epoch, and do not reseed it each epoch",
    )
    return RepeatedEpochOrder.finding(
        severity,
        loader,
        f"Epoch {epoch} began with the same samples, in the same order, as epoch {epoch - 1}.",
        ranks={ranks.label(where): f"repeated; the order comes from {culprit}"},
        consequence="" if severity == "info" else "Every epoch has the same batches, and each rank the same shard.",
        fix=fix,
    )


def replayed_on_resume(loader: str, epoch: int, replayed: int, culprit: str, workers: bool) -> Finding:
    cause = "Lightning makes the first iterator, and its workers draw, before it sets the epoch."
    return RepeatedEpochOrder.finding(
        "warning",
        loader,
        f"After the resume, epoch {epoch} has the order of epoch {replayed}."
        f" {cause if workers else f'The {culprit} was not told the epoch in time.'}",
        consequence="A job that is resumed often trains on the same order, or the same start of it, again and again.",
        fix='pass fix=["repeated-epoch-order"], or call set_epoch(self.trainer.current_epoch) on your own sampler'
        " or dataset in train_dataloader()",
    )


def duplicated_across_ranks(loader: str, lines: Mapping[int, str], stream: bool) -> Finding:
    return DuplicatedData.finding(
        "error",
        loader,
        "The ranks are given the same samples.",
        ranks=ranks.evidence(lines),
        consequence="Their gradients are copies of each other: more devices add cost, and no data.",
        fix="shard the stream by rank, as with itertools.islice(items, rank, None, world_size), or with"
        " datasets.distributed.split_dataset_by_node for Hugging Face"
        if stream
        else "leave use_distributed_sampler on, or give the loader a DistributedSampler",
    )


def duplicated_across_workers(loader: str, workers: int, where: Sequence[int]) -> Finding:
    return DuplicatedData.finding(
        "warning",
        loader,
        f"Each of the loader's {workers} workers yields the same samples.",
        ranks={ranks.label(where): f"every sample comes {workers} times"},
        consequence=f"An epoch is {workers} times too long, and repeats itself.",
        fix="shard the stream by torch.utils.data.get_worker_info() too: keep every num_workers-th item, from id on",
    )


def overlapping_shards(loader: str, cause: str, shared: int, sampled: int) -> Finding:
    why, fix = {
        "seeds": ("their samplers have different seeds", f'{ONE_SEED}, or pass fix=["overlapping-shards"]'),
        "generators": (
            "each draws its own permutation before taking its share",
            'shuffle with a generator seeded by the epoch alone, or pass fix=["overlapping-shards"]',
        ),
        "listing": (
            "their datasets hold the same items in different orders",
            "sort the listing, and shuffle it only with a seed that all ranks share",
        ),
        "unknown": (
            "they disagree on the order or on what an index means",
            f"sort any listing, shuffle before sharding with a seed that all ranks share, and {ONE_SEED}",
        ),
    }[cause]
    count = f" Of {sampled:,} samples that were noted, {shared:,} went to two ranks." if shared else ""
    return OverlappingShards.finding(
        "warning",
        loader,
        f"The ranks' shards overlap, because {why}.{count}",
        consequence="In each epoch some samples come twice, and a quarter to a third never come.",
        fix=fix,
    )


def dropped_samples(loader: str, what: str, offered: Sequence[int], kept: Sequence[int]) -> Finding:
    return DroppedSamples.finding(
        "warning",
        loader,
        f"Your {what} already gives each rank its own share, and Lightning's injected sampler shards that again.",
        ranks=ranks.evidence([f"gets {k:,} of its {o:,} samples" for o, k in zip(offered, kept)]),
        consequence=f"In each epoch, {1 - sum(kept) / sum(offered):.0%} of the samples reach no rank.",
        fix="pass Trainer(use_distributed_sampler=False), or drop your own sharding",
    )


def overridden_sampler(loader: str, change: str, sampler: str, detail: str) -> Finding:
    message, fix = {
        "batch": (
            f"Lightning rebuilt this loader without its {sampler}: {detail}.",
            "pass batch_size and sampler to the DataLoader, in place of a plain BatchSampler",
        ),
        "samples": (
            f"Lightning replaced this loader's {sampler} with a DistributedSampler over the whole dataset: {detail}.",
            "derive the sampler from torch.utils.data.Sampler, which Lightning wraps and does not replace",
        ),
        "order": (
            f"Lightning replaced the order of this loader's {sampler} with its own: {detail}.",
            "to keep the order, shard it yourself, as with DistributedSampler(dataset, shuffle=False)",
        ),
    }[change]
    harm = "" if change == "order" else "The job does not get the data that it gets on one device."
    return OverriddenSampler.finding(
        "info" if change == "order" else "warning", loader, message, consequence=harm, fix=fix
    )


def split_leak(severity: Severity, loader: str, owner: int, hits: Sequence[int], sampled: int) -> Finding:
    same = severity == "info"
    return SplitLeak.finding(
        severity,
        loader,
        "The training set holds validation samples, in the same way on every rank."
        if same
        else f"The ranks split the data differently, so rank {owner} validates on samples that others train on.",
        ranks=ranks.evidence(
            [f"trains on {count} of {sampled:,} sampled from rank {owner}'s validation" for count in hits]
        ),
        consequence="Validation scores are too good.",
        fix="split with one fixed generator, as in random_split(data, sizes, torch.Generator().manual_seed(0)),"
        " and sort any listing first",
    )


def shared_randomness(places: Sequence[str], world: int) -> Finding:
    return SharedRandomness.finding(
        "info",
        places[0],
        f"All ranks draw the same random numbers in {' and in '.join(places)}.",
        consequence=f"Noise, dropout masks or augmentation are repeated on {world} ranks.",
        fix='pass fix=["shared-randomness"], or call torch.manual_seed(seed + self.global_rank) in on_train_start and'
        " seed_everything(seed, workers=True); not seed_everything(seed + rank), which breaks the sharding",
    )
