"""The words of this family's findings."""

import math
from collections.abc import Mapping, Sequence

from lightning_ddp_guard.checks.sampling.rules import (
    DroppedSamples,
    DuplicatedData,
    MismatchedBatches,
    MismatchedDataset,
    OverlappingShards,
    OverriddenSampler,
    RepeatedEpochOrder,
    ResumeReplaysData,
    SharedRandomness,
    SplitLeak,
)
from lightning_ddp_guard.checks.sampling.shape import Shape
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.line import Line, location
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.core.wording import Wording

_SAVE_THE_PLACE = (
    "resume from a checkpoint at the end of an epoch, or use a loader with state_dict and load_state_dict, such as"
    " torchdata's StatefulDataLoader"
)


def repeated_order(
    severity: Severity,
    loader: str,
    epoch: int,
    culprit: str,
    why: str,
    where: Sequence[int],
    set_at: Line | None,
    words: Wording,
) -> Finding:
    stale = words.set_epoch.format(culprit)
    if set_at := set_at if why == "stale" else None:
        stale = f"the set_epoch at {set_at} gives the {culprit} no new epoch; give that very object the current one"
    fix = {
        "stale": stale + RepeatedEpochOrder.or_repair(),
        "workers": f"persistent workers keep their old copy of the {culprit}: pass persistent_workers=False"
        + RepeatedEpochOrder.or_repair(),
        "fixed": "nothing, if that is meant; otherwise shuffle with a seed that includes the epoch",
    }.get(why, f"make the {culprit} shuffle with a seed that includes the epoch, and do not reseed it each epoch")
    return RepeatedEpochOrder.finding(
        severity,
        loader,
        f"Epoch {epoch} began with the same samples, in the same order, as epoch {epoch - 1}.",
        ranks={ranks.label(where): f"repeated; the order comes from {culprit}"},
        consequence="" if severity == "info" else "Every epoch has the same batches, and each rank the same shard.",
        fix=fix,
        location=location(set_at),
    )


def replayed_on_resume(loader: str, epoch: int, replayed: int, culprit: str, workers: bool, words: Wording) -> Finding:
    cause = "Lightning makes the first iterator, and its workers draw, before it sets the epoch."
    return RepeatedEpochOrder.finding(
        "warning",
        loader,
        f"After the resume, epoch {epoch} has the order of epoch {replayed}."
        f" {cause if workers else f'The {culprit} was not told the epoch in time.'}",
        consequence="A job that is resumed often trains on the same order, or the same start of it, again and again.",
        fix=words.set_epoch_on_resume + RepeatedEpochOrder.or_repair(),
    )


def resume_replays(loader: str, epoch: int, done: int, batches: float) -> Finding:
    lost = f"{plural(min(done, batches - done), 'batch')} come" if math.isfinite(batches) else "Its first batches come"
    return ResumeReplaysData.finding(
        "warning",
        loader,
        f"The fit resumed at batch {done:,} of epoch {epoch}, and the loader began again from its first batch.",
        consequence=f"{lost} twice" + (", and as many never." if math.isfinite(batches) else ", after every resume."),
        fix=_SAVE_THE_PLACE + ResumeReplaysData.or_repair(),
    )


def resume_repaired(done: int) -> Finding:
    message = f"The resumed epoch goes on where it was saved, after its first {plural(done, 'batch')}."
    return ResumeReplaysData.repair("train loader 0", message, fix=_SAVE_THE_PLACE)


def mismatched_dataset(loader: str, sizes: Sequence[int], uneven: bool, evened: bool) -> Finding:
    """`evened`: the repair of uneven batches is on, and that was accepted as enough."""
    harm = "Each rank's DistributedSampler deals out another list, so some samples come twice and others never."
    return MismatchedDataset.finding(
        "info" if evened else "warning",
        loader,
        f"The ranks' datasets differ in length, from {min(sizes):,} to {max(sizes):,} items.",
        ranks=ranks.evidence([plural(size, "item") for size in sizes]),
        consequence=harm
        + (" Their numbers of batches differ too, which hangs the job." if uneven and not evened else ""),
        fix="build the same dataset on every rank: list its files once they are all there, or share one manifest, and"
        " filter it with no seed or file that belongs to one rank",
        explains=(OverlappingShards.id, "collective-mismatch", "stalled-rank", "uneven-batches"),
        replaces=(OverlappingShards.id, "uneven-batches") if uneven else (),
    )


def _different_inputs(subject: str, message: str, kinds: Sequence[object], fix: str, line: Line | None) -> Finding:
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds), 1)}
    return MismatchedBatches.finding(
        "error",
        subject,
        message,
        ranks=ranks.evidence([f"input {numbers[kind]}" for kind in kinds]),
        consequence="Their parts of each layer are added up as if they came from one sample: the model learns noise.",
        fix=fix,
        location=location(line),
        explains=("unsynced-gradients", "diverged-weights", "diverged-optimizer", "collective-mismatch"),
    )


def mismatched_batches(digests: Sequence[str], words: Wording) -> Finding:
    fix = "give every rank the same data, with no DistributedSampler, and one seed for its order and augmentation"
    if words.data_group:
        fix = f"{words.shard_loader}, with one seed on all ranks; seed any augmentation with seed + rank"
    return _different_inputs("train loader 0", "Tensor-parallel peers are given different batches.", digests, fix, None)


def mismatched_inputs(kinds: Sequence[int], line: Line | None, words: Wording) -> Finding:
    message = f"Tensor-parallel peers load the same batch, and {words.step} makes different inputs of it."
    fix = f"draw the same random numbers on peers: call torch.manual_seed(seed{' + rank' * bool(words.data_group)})"
    return _different_inputs(words.step, message, kinds, fix, line)


def how_to_shard(shape: Shape, words: Wording) -> str:
    if shape.iterable_dataset:
        return (
            f"shard the stream by {words.data_rank or 'rank'}, as with itertools.islice(items, rank, None, world_size),"
            " or with datasets.distributed.split_dataset_by_node for Hugging Face"
        )
    if shape.own_shard and not words.data_group:
        return "give the DistributedSampler this process's global rank, and the world size as num_replicas"
    return words.shard_loader


def evaluated_everywhere(loader: str, lines: Mapping[int, str], predicts: bool, summed: bool, fix: str) -> Finding:
    harm = "Means are right, and more devices save no time."
    if predicts or summed:
        harm = (
            "Every prediction is made once on each rank." if predicts else "Sums count each sample once on each rank."
        )
    severity: Severity = "warning" if predicts or summed else "info"
    message = "Every rank goes through the same samples."
    return DuplicatedData.finding(severity, loader, message, ranks=ranks.evidence(lines), consequence=harm, fix=fix)


def duplicated_across_ranks(loader: str, lines: Mapping[int, str], fix: str) -> Finding:
    return DuplicatedData.finding(
        "error",
        loader,
        "The ranks are given the same samples.",
        ranks=ranks.evidence(lines),
        consequence="Their gradients are copies of each other: more devices add cost, and no data.",
        fix=fix,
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


def overlapping_shards(loader: str, cause: str, shared: int, sampled: int, words: Wording) -> Finding:
    why, fix = {
        "seeds": ("their samplers have different seeds", words.one_seed + OverlappingShards.or_repair()),
        "own seeds": (
            "their samplers were given different seeds",
            "give the DistributedSampler the same seed on every rank" + OverlappingShards.or_repair(),
        ),
        "generators": (
            "each draws its own permutation before taking its share",
            "shuffle with a generator seeded by the epoch alone" + OverlappingShards.or_repair(),
        ),
        "listing": (
            "their datasets hold the same items in different orders",
            "sort the listing, and shuffle it only with a seed that all ranks share",
        ),
        "unknown": (
            "they disagree on the order or on what an index means",
            "sort any listing, and shuffle before sharding with a seed that all ranks share",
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


def dropped_samples(loader: str, what: str, offered: Sequence[int], shapes: Sequence[Shape], words: Wording) -> Finding:
    words, kept = Wording() if shapes[0].own_shard else words, [shape.share or 0 for shape in shapes]
    return DroppedSamples.finding(
        "warning",
        loader,
        f"Your {what} already gives each rank its own share, and {words.sharder} shards that again.",
        ranks=ranks.evidence([f"gets {k:,} of its {o:,} samples" for o, k in zip(offered, kept)]),
        consequence=f"In each epoch, {1 - sum(kept) / sum(offered):.0%} of the samples reach no rank.",
        fix=f"{words.leave_sharding_off}, or drop the sharding in your {what}",
    )


def dropped_from_evaluation(
    loader: str, missing: int, size: int, kept: Sequence[int], owners: Sequence[str]
) -> Finding:
    return DroppedSamples.finding(
        "warning",
        loader,
        f"drop_last leaves {missing:,} of the {size:,} samples out of this evaluation.",
        ranks=ranks.evidence([f"gets {plural(count, 'sample')}" for count in kept]),
        consequence="Scores cover a part of the set, which changes with the batch size and the number of ranks.",
        fix=f"pass drop_last=False to its {' and its '.join(owners)}",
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
        "wrapped": (
            f"Lightning does not keep the order of this loader's {sampler}: {detail}.",
            "to keep the order, shard in the sampler itself, and pass Trainer(use_distributed_sampler=False)",
        ),
    }[change]
    order_alone = change in ("order", "wrapped")
    harm = "" if order_alone else "The job does not get the data that it gets on one device."
    return OverriddenSampler.finding("info" if order_alone else "warning", loader, message, consequence=harm, fix=fix)


def split_leak(severity: Severity, loader: str, owner: int, hits: Sequence[int], sampled: int) -> Finding:
    same, who = severity == "info", ranks.named([owner])
    return SplitLeak.finding(
        severity,
        loader,
        "The training set holds validation samples, in the same way on every rank."
        if same
        else f"The ranks split the data differently, so {who} validates on samples that others train on.",
        ranks=ranks.evidence([f"trains on {count} of {sampled:,} sampled from {who}'s validation" for count in hits]),
        consequence="Validation scores are too good.",
        fix="take the validation items out of the training set"
        if same
        else "sort any listing, and split with one seed that all ranks share, as in"
        " random_split(data, sizes, torch.Generator().manual_seed(0))",
    )


def shared_randomness(in_step: bool, in_loader: bool, in_workers: bool, world: int, words: Wording) -> Finding:
    places = [place for place, shared in ((words.step, in_step), ("the loader", in_loader)) if shared]
    steps, workers = in_step or not in_workers, in_loader and in_workers
    fixes = [fix for fix, needed in ((words.seed_steps, steps), (words.seed_workers, workers)) if needed]
    return SharedRandomness.finding(
        "info",
        places[0],
        f"All ranks draw the same random numbers in {' and in '.join(places)}.",
        consequence=f"Noise, dropout masks or augmentation are repeated on {world} ranks.",
        fix=" and ".join(fixes) + SharedRandomness.or_repair(),
    )


def same_generations(severity: Severity | None, phase: str, place: str, world: int) -> Finding:
    """Without a severity, the draws are the same and the outputs are not."""
    stage = "predict" if phase == "prediction" else phase
    code = f"{stage}_step" if place == "step" else f"on_{stage}_*{place}"
    fix = f"call torch.manual_seed(seed + self.global_rank) before the first draw, as in on_{stage}_start"
    if phase == "validation":  # seeding the global generator there would make every epoch of training alike
        fix = "draw with generator=torch.Generator(self.device).manual_seed(seed + self.global_rank), made once"
    return SharedRandomness.finding(
        severity or "info",
        code,
        f"All ranks draw the same random numbers in {code}{', and generate the same output' if severity else ''}.",
        consequence=f"Each sample is generated {world} times, and a score over them sees 1 in {world} as many."
        if severity
        else f"The noise is repeated on {world} ranks.",
        fix=fix,
    )
