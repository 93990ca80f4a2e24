import itertools
import random

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import loops, meshes
from support.jobs import Classifier, Feed, Rows, evaluating, fit, generator, held_out, make_trainer, shuffled, trained
from support.ranks import rank, world
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Subset, random_split

OWN = {"use_distributed_sampler": False}


def seen(loader, model=None, **options):
    return trained(model or Classifier(), loader, **options)["seen"]


def each_once(size=96, epoch=0, first=0):
    return lambda results: sorted(i for result in results for i in result[epoch]) == list(range(first, first + size))


def all_differ(results):
    return results[0] != results[1]


def test_set_epoch(prove):
    class Batches(BatchSampler):
        def __init__(self):
            self.inner = DistributedSampler(Rows(), world(), rank())

        def __len__(self):
            return 6

        def __iter__(self):
            return iter(torch.tensor(list(self.inner)).view(6, 8).tolist())

    def job(fixed):
        model, batches = Classifier(), Batches()
        if fixed:
            model.on_train_epoch_start = lambda: batches.inner.set_epoch(model.current_epoch)
        return seen(DataLoader(Rows(), batch_sampler=batches), model, **OWN)

    printed = "call set_epoch(self.current_epoch) on the DistributedSampler in on_train_epoch_start"
    prove("repeated-epoch-order", job, printed, lambda results: all(own[0] != own[1] for own in results))


class KeepsItsPlace(DataLoader):
    done = resume_at = 0

    def __iter__(self):
        self.done, self.resume_at = self.resume_at, 0
        for batch in itertools.islice(super().__iter__(), self.done, None):
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.resume_at = state["done"]


def test_a_loader_that_keeps_its_place(prove):
    def job(fixed):
        def loader():
            return (KeepsItsPlace if fixed else DataLoader)(Rows(), 8, shuffle=True)

        saver = ModelCheckpoint(".", "at{step}", every_n_train_steps=2, save_top_k=-1)
        before = seen(loader(), max_epochs=1, callbacks=[saver], enable_checkpointing=True)
        return {0: before[0][:16] + seen(loader(), max_epochs=1, ckpt_path="atstep=2.ckpt")[0]}

    prove("resume-replays-data", job, "a loader with state_dict and load_state_dict", each_once())


def test_a_stream_sharded_by_rank(prove):
    class Stream(Feed):
        def __iter__(self):
            items = super().__iter__()
            return itertools.islice(items, rank(), None, world()) if self.fixed else items

    def job(fixed):
        stream = Stream(by_rank=False)
        stream.fixed = fixed
        return seen(DataLoader(stream, 8))

    prove("duplicated-data", job, "itertools.islice(items, rank, None, world_size)", each_once())


def test_a_stream_sharded_by_worker(prove):
    def job(fixed):
        return seen(DataLoader(Feed(by_worker=fixed), 8, num_workers=2), max_epochs=1)

    prove("duplicated-data", job, "keep every num_workers-th item, from id on", each_once())


def test_a_predicted_stream_sharded_by_rank(prove):
    def job(fixed):
        model = Classifier()
        model.predict_step = lambda batch, *_: batch[2]
        return [torch.cat(make_trainer().predict(model, DataLoader(Feed(by_rank=fixed), 8))).tolist()]

    prove("duplicated-data", job, "shard the stream by rank", each_once())


def test_one_seed_on_every_rank(prove):
    def job(fixed):
        pl.seed_everything(5 if fixed else 5 + rank())
        return seen(shuffled())

    prove("overlapping-shards", job, "call seed_everything with one seed on every rank", each_once())


def test_a_sorted_listing(prove):
    def job(fixed):
        listing = random.Random(rank()).sample(range(96), 96)
        return seen(DataLoader(Subset(Rows(), sorted(listing) if fixed else listing), 8, shuffle=True), max_epochs=3)

    prove("overlapping-shards", job, "sort the listing", each_once())


def test_the_same_dataset_on_every_rank(prove):
    def job(fixed):
        return seen(shuffled(96 if fixed else 96 - rank()))

    prove("mismatched-dataset", job, "build the same dataset on every rank", each_once())


def test_sharding_once(prove):
    def job(fixed):
        loader = DataLoader(Subset(Rows(), range(rank(), 96, 2)), 8, shuffle=True)
        return seen(loader, use_distributed_sampler=not fixed)

    prove("dropped-samples", job, "pass Trainer(use_distributed_sampler=False)", each_once())


def test_an_evaluation_that_keeps_its_last_batch(prove):
    def job(fixed):
        make_trainer().test(model := evaluating(), held_out(36, drop_last=not fixed))
        return model.seen

    prove("dropped-samples", job, "pass drop_last=False to its DataLoader", each_once(36, "val0", 5000))


def test_a_batch_size_in_place_of_a_batch_sampler(prove):
    def job(fixed):
        model, sampler = Classifier(), RandomSampler(Rows())
        options = {"batch_size": 8, "sampler": sampler} if fixed else {"batch_sampler": BatchSampler(sampler, 8, False)}
        model.train_dataloader = lambda: DataLoader(Rows(), **options)
        make_trainer(max_steps=2).fit(model)
        return len(model.seen[0])

    prove("overridden-sampler", job, "pass batch_size and sampler to the DataLoader", lambda sizes: sizes == [16, 16])


def test_a_seeded_split(prove):
    def job(fixed):
        torch.manual_seed(rank())
        train, val = random_split(Rows(128), [96, 32], *[torch.Generator().manual_seed(0)] * fixed)
        fit(model := evaluating(), DataLoader(train, 8, shuffle=True), DataLoader(val, 8))
        return model.seen

    def are_apart(results):
        return {i for own in results for i in own[0]}.isdisjoint(i for own in results for i in own["val0"])

    prove("split-leak", job, "random_split(data, sizes, torch.Generator().manual_seed(0))", are_apart)


def test_a_seed_for_each_ranks_steps(prove):
    class Noisy(Classifier):
        def loss(self, batch):
            self.noise = torch.randn_like(batch[0])
            return super().loss((batch[0] + self.noise, batch[1]))

    def job(fixed):
        model = Noisy()
        if fixed:
            model.on_train_start = lambda: torch.manual_seed(7 + model.global_rank)
        fit(model)
        return model.noise.tolist()

    prove("shared-randomness", job, "call torch.manual_seed(seed + self.global_rank) in on_train_start", all_differ)


def test_a_seed_for_each_ranks_predictions(prove):
    def job(fixed):
        model = Classifier()
        model.predict_step = lambda batch, *_: model(torch.randn(8, 6))
        if fixed:
            model.on_predict_start = lambda: torch.manual_seed(7 + model.global_rank)
        return torch.cat(make_trainer().predict(model, held_out())).tolist()

    prove("shared-randomness", job, "before the first draw, as in on_predict_start", all_differ)


def test_a_generator_for_each_ranks_validation(prove):
    class Model(Classifier):
        own = None

        def validation_step(self, batch, index):
            self.images = self(torch.randn(8, 6, generator=self.own))
            return self.images

    def job(fixed):
        model = Model()
        model.own = generator(7 + rank()) if fixed else None
        fit(model, None, held_out())
        return model.images.tolist()

    prove("shared-randomness", job, "generator=torch.Generator(self.device).manual_seed(seed +", all_differ)


def test_a_sampler_for_the_data_parallel_group(prove):
    def job(fixed):
        def script():
            mesh = meshes.mesh_of(dp=2, tp=2)
            loader = meshes.loader_on(mesh["dp"]) if fixed else loops.sharded()
            loops.train(meshes.fsdp(meshes.split(mesh["tp"]), mesh=mesh["dp"]), loader)
            return next(iter(loader))[2].tolist()

        return loops.watched(script)()

    printed = 'num_replicas=mesh["dp"].size(), rank=mesh["dp"].get_local_rank()'
    prove("mismatched-batches", job, printed, lambda results: results[0] == results[1], ranks=4)
