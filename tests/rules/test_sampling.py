import random

import lightning.pytorch as pl
import pytest
import torch
from support.jobs import (
    FIX,
    Classifier,
    EpochFeed,
    Feed,
    Rows,
    fit,
    generator,
    make_trainer,
    shuffled,
    trained,
)
from support.ranks import rank, world
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

OWN = {"use_distributed_sampler": False}


def orders_differ(result):
    return len({tuple(ids) for ids in result["seen"].values()}) == len(result["seen"])


def covers_once(run, epoch, size=96):
    return sorted(i for result in run.results for i in result["seen"][epoch]) == list(range(size))


class Buckets:
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12 // world()

    def __iter__(self):
        return iter(torch.randperm(96, generator=generator(self.epoch)).view(12, 8)[rank() :: world()].tolist())


class Lazy(Dataset):
    """Nothing in its attributes says what it holds, and each rank augments in its own way."""

    def __init__(self, order=range(96), noise=0.0):
        rows, order = Rows(), list(order)
        self.load = lambda i: rows[order[i]]
        self.noise, self.random = noise, generator(rank())

    def __len__(self):
        return 96

    def __getitem__(self, index):
        features, label, name = self.load(index)
        return features + self.noise * torch.randn(6, generator=self.random), label, name


def told_each_epoch(target):
    model = Classifier()
    model.on_train_epoch_start = lambda: target.set_epoch(model.current_epoch)
    return model


class Remapped(Rows):
    def __init__(self):
        super().__init__()
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.order = torch.randperm(96, generator=generator(epoch))

    def __getitem__(self, index):
        return super().__getitem__(self.order[index])


def in_turn(data):
    return DataLoader(data, 8, sampler=DistributedSampler(data, world(), rank(), shuffle=False))


UNSEEDED = {
    "Remapped": lambda: ((data := Remapped()), in_turn(data)),
    "Buckets": lambda: ((batches := Buckets()), DataLoader(Rows(), batch_sampler=batches)),
    "EpochFeed": lambda: ((feed := EpochFeed()), DataLoader(feed, 8)),
}


@pytest.mark.parametrize("name", UNSEEDED)
def test_repeated_epoch_order_fires_and_both_fixes_work(launch, name):
    run = launch(lambda: fit(Classifier(), UNSEEDED[name]()[1], **OWN)).stopped()
    assert name in run.finding("repeated-epoch-order")["fix"]

    def by_hand():
        target, loader = UNSEEDED[name]()
        return trained(told_each_epoch(target), loader, **OWN)

    manual = launch(by_hand).quiet()
    assert manual.status("repeated-epoch-order") == "passed"
    repaired = launch(lambda: trained(Classifier(), UNSEEDED[name]()[1], **OWN, **FIX)).quiet()
    assert repaired.finding("repeated-epoch-order")["repaired"]
    assert repaired.results == manual.results


def test_persistent_workers_keep_a_stale_dataset(launch):
    def job(**options):
        feed = EpochFeed()
        return trained(told_each_epoch(feed), DataLoader(feed, 8, num_workers=1, persistent_workers=True), **options)

    assert "persistent" in launch(job).stopped().finding("repeated-epoch-order")["fix"]
    assert orders_differ(launch(lambda: job(**FIX)).quiet().results[0])


def test_a_fixed_order_is_a_note(launch):
    def job():
        fit(Classifier(), DataLoader(Rows(), 8, sampler=DistributedSampler(Rows(), world(), rank(), shuffle=False)))

    assert launch(job).quiet().finding("repeated-epoch-order")["severity"] == "info"


def test_a_shuffle_without_an_epoch_is_a_warning(launch):
    class Once(Sampler):
        def __len__(self):
            return 48

        def __iter__(self):
            return iter(torch.randperm(96, generator=generator(3))[rank() :: 2].tolist())

    run = launch(lambda: fit(Classifier(), DataLoader(Rows(), 8, sampler=Once()), **OWN) and None)
    assert run.finding("repeated-epoch-order")["severity"] == "warning"


def test_a_stream_that_forgets_its_passes_in_workers_is_a_warning(launch):
    run = launch(lambda: trained(Classifier(), DataLoader(Feed(), 8, num_workers=1)))
    assert run.finding("repeated-epoch-order")["severity"] == "warning"


@pytest.mark.parametrize("source", ["workers", "stream"])
def test_a_resume_that_replays_an_epoch(launch, source):
    def job(**options):
        make = (lambda: shuffled(num_workers=1)) if source == "workers" else lambda: DataLoader(EpochFeed(), 8)
        before = Classifier()
        fit(before, make(), **FIX).save_checkpoint("last.ckpt")
        after = trained(Classifier(), make(), ckpt_path="last.ckpt", max_epochs=3, **options)
        return after["seen"][2] == before.seen[0]

    run = launch(job)
    assert all(run.results)
    assert "epoch 2 has the order of epoch 0" in run.finding("repeated-epoch-order")["message"]
    assert not any(launch(lambda: job(**FIX)).quiet().results)


def own_order():
    return DataLoader(Rows(), 8, shuffle=True, generator=generator(rank()))


class Augmented(Feed):
    def __iter__(self):
        noise = generator(rank())
        return ((x + torch.randn(6, generator=noise), y, name) for x, y, name in super().__iter__())


DUPLICATED = {
    "a stream that ignores the rank": lambda: DataLoader(Feed(by_rank=False), 8),
    "an augmented stream": lambda: DataLoader(Augmented(by_rank=False), 8),
    "no sampler": shuffled,
    "no sampler, each in its own order": own_order,
    "no sampler, augmented": lambda: DataLoader(Lazy(noise=1), 8, shuffle=True),
    "a list of batches": lambda: list(DataLoader(Rows(), 8)),
}


@pytest.mark.parametrize("name", DUPLICATED)
def test_duplicated_data_across_ranks(launch, name):
    def job():
        model = Classifier()
        loader = DUPLICATED[name]()
        fit(model, pl.utilities.CombinedLoader(iter(loader)) if isinstance(loader, list) else loader, **OWN)

    assert launch(job).stopped().finding("duplicated-data")["severity"] == "error"


def test_the_duplicated_one_of_several_loaders_is_named(launch):
    class Model(Classifier):
        def training_step(self, batch, index):
            return self.loss(batch["a"]) + self.loss(batch["b"])

    run = launch(lambda: fit(Model(), {"a": shuffled(), "b": DataLoader(Feed(48, by_rank=False), 8)})).stopped()
    assert [finding["subject"] for finding in run.findings("duplicated-data")] == ["train loader 1"]


@pytest.mark.parametrize("by_worker", [False, True])
def test_duplicated_data_across_workers(launch, by_worker):
    loader = DataLoader(Feed(by_worker=by_worker), 8, num_workers=2)
    run = launch(lambda: trained(Classifier(), loader, max_epochs=1)).finished()
    assert [finding["severity"] for finding in run.findings("duplicated-data")] == ([] if by_worker else ["warning"])


class SharedTimesteps(Feed):
    def __iter__(self):
        return ((*item, int(torch.randint(1000, ()))) for item in super().__iter__())


def sorted_by_class():
    rows = Rows()
    ordered = [(rows.features[i], torch.tensor(i // 24), i // 2) for i in range(96)]
    return DataLoader(ordered[rank() :: world()], 8, shuffle=True)


def twice_each():
    rows = Rows(48)
    items = [rows[i // 2] for i in range(96)]
    return DataLoader(items, 8, sampler=DistributedSampler(items, world(), rank()))


def with_replacement():
    return DataLoader(Rows(), 8, sampler=RandomSampler(Rows(), True, 96, generator(rank())))


HONEST = {
    "a dataset for each rank": lambda: DataLoader(Rows(48, first=100 * rank()), 8, shuffle=True),
    "shards with the same labels and ids": sorted_by_class,
    "draws from the shared seed beside each sample": lambda: DataLoader(SharedTimesteps(), 8),
    "every sample twice": twice_each,
    "replacement": with_replacement,
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_likenesses_are_quiet(launch, name):
    run = launch(lambda: trained(Classifier(), HONEST[name](), max_epochs=3, **OWN)).quiet()
    assert run.status("duplicated-data") == run.status("overlapping-shards") == "passed"


def seeds_differ():
    pl.seed_everything(5 + rank())
    return DataLoader(Lazy(noise=1), 8, shuffle=True)


def generators_differ():
    torch.manual_seed(rank())
    return DataLoader(Rows(), 8, sampler=SubsetRandomSampler(range(96)))


@pytest.mark.parametrize("make", [seeds_differ, generators_differ])
def test_overlapping_shards_fires_and_is_repaired(launch, make):
    run = launch(lambda: trained(Classifier(), make()), ranks=3)
    assert run.finding("overlapping-shards")["severity"] == "warning"
    assert not covers_once(run, 0)
    run = launch(lambda: trained(Classifier(), make(), **FIX), ranks=3).quiet()
    assert covers_once(run, 0) and covers_once(run, 1) and orders_differ(run.results[0])
    assert run.finding("overlapping-shards")["repaired"]


@pytest.mark.parametrize("kind", ["listed", "lazy"])
def test_overlapping_shards_from_a_listing_in_another_order(launch, kind):
    def job(same):
        order = random.Random(0 if same else rank()).sample(range(96), 96)
        data = Subset(Rows(), order) if kind == "listed" else Lazy(order)
        return trained(Classifier(), DataLoader(data, 8, shuffle=True), max_epochs=3)

    assert "sort" in launch(lambda: job(same=False)).finding("overlapping-shards")["fix"]
    launch(lambda: job(same=True)).quiet()


class MyShare(Sampler):
    def __len__(self):
        return 48

    def __iter__(self):
        return iter((2 * torch.randperm(48) + rank()).tolist())


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Rows(), 8, sampler=MyShare()),
        lambda: DataLoader(Subset(Rows(), range(rank(), 96, 2)), 8, shuffle=True),
    ],
    ids=["sampler", "dataset"],
)
def test_dropped_samples_fires_and_its_fix_works(launch, make):
    assert "50%" in launch(lambda: trained(Classifier(), make())).finding("dropped-samples")["consequence"]
    assert covers_once(launch(lambda: trained(Classifier(), make(), **OWN)).quiet(), 0)


def test_weighted_draws_and_batch_limits_drop_nothing(launch):
    def job():
        sampler = WeightedRandomSampler(torch.ones(96), 48, generator=generator(rank()))
        return trained(Classifier(), DataLoader(Rows(), 5, sampler=sampler, drop_last=True), limit_train_batches=3)

    assert launch(job).quiet().status("dropped-samples") == "passed"


def test_overridden_sampler_changes_the_samples(launch):
    def job(base):
        class Balanced(base):
            def __init__(self, data):
                self.data_source, self.replacement, self._num_samples = data, False, None

            def __len__(self):
                return 96

            def __iter__(self):
                return iter((torch.randperm(96) // 2).tolist())

        return trained(Classifier(), DataLoader(Rows(), 8, sampler=Balanced(Rows())))

    assert "48 different" in launch(lambda: job(RandomSampler)).finding("overridden-sampler")["message"]
    assert max(launch(lambda: job(Sampler)).quiet().results[0]["seen"][0]) < 48


def test_overridden_sampler_changes_the_batch_size(launch):
    def job():
        model = Classifier()
        model.train_dataloader = lambda: DataLoader(Rows(), batch_sampler=BatchSampler(RandomSampler(Rows()), 8, False))
        make_trainer(max_steps=2).fit(model)

    assert "from 8 to 1" in launch(job).finding("overridden-sampler")["message"]


def test_overridden_order_is_a_note(launch):
    run = launch(lambda: trained(Classifier(), DataLoader(Rows(), 8))).quiet()
    assert run.finding("overridden-sampler")["severity"] == "info"


class Noisy(Classifier):
    def loss(self, batch):
        noise = torch.randn_like(batch[0])
        self.seen.setdefault("noise", []).append(float(noise.sum()))
        return super().loss((batch[0] + noise, batch[1]))


def test_shared_randomness_is_repaired_only_when_named(launch):
    def job(fix):
        return trained(Noisy(), DataLoader(Rows(), 8, sampler=SubsetRandomSampler(range(96))), guarded={"fix": fix})

    run = launch(lambda: job(True)).quiet()
    assert not run.finding("shared-randomness")["repaired"]
    assert run.results[0]["seen"]["noise"] == run.results[1]["seen"]["noise"]
    run = launch(lambda: job("shared-randomness")).quiet()
    assert run.finding("shared-randomness")["repaired"]
    assert set(run.results[0]["seen"]["noise"]).isdisjoint(run.results[1]["seen"]["noise"])
    assert covers_once(run, 0) and covers_once(run, 1)
    assert launch(lambda: job("shared-randomness")).results == run.results


@pytest.mark.parametrize("per_rank", [False, True])
def test_shared_randomness_in_workers(launch, per_rank):
    class Jittered(Rows):
        def __getitem__(self, index):
            features, *rest = super().__getitem__(index)
            return features + torch.randn(6), *rest

    def job():
        pl.seed_everything(1, workers=per_rank)
        return trained(Classifier(), DataLoader(Jittered(), 8, shuffle=True, num_workers=1), max_epochs=1)

    assert launch(job).quiet().status("shared-randomness") == ("passed" if per_rank else "fired")


def test_an_order_that_lightnings_wrapper_shuffles_is_a_note(launch):
    class EasyFirst(Sampler):
        def __len__(self):
            return 96

        def __iter__(self):
            return iter(range(95, -1, -1))

    run = launch(lambda: trained(Classifier(), DataLoader(Rows(), 8, sampler=EasyFirst()))).quiet()
    assert "does not keep the order of this loader's EasyFirst" in run.finding("overridden-sampler")["message"]
