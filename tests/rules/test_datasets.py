"""What the ranks' datasets hold: their lengths, and the split between training and validation."""

import numpy as np
import pytest
import torch
from support.jobs import FIX, Classifier, Rows, Validating, fit, generator, held_out, shuffled, trained
from support.ranks import rank, source_at
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler, random_split

import lightning_ddp_guard as guard


@pytest.mark.parametrize("as_lists", [False, True])
def test_split_leak_fires_and_its_fix_works(launch, as_lists):
    def job(seed):
        parts = random_split(Rows(128), [96, 32], generator(seed))
        train, val = ([part[i] for i in range(len(part))] if as_lists else part for part in parts)
        fit(Validating(), DataLoader(train, 8, shuffle=True), DataLoader(val, 8))

    assert launch(lambda: job(rank())).stopped().finding("split-leak")["severity"] == "error"
    assert launch(lambda: job(0)).quiet().status("split-leak") == "passed"


def test_the_same_overlap_on_all_ranks_is_a_note(launch):
    run = launch(lambda: trained(Validating(), shuffled(), DataLoader(Rows(), 8))).quiet()
    assert run.finding("split-leak")["severity"] == "info"


class Transformed(Dataset):
    def __init__(self, part):
        self.part, self.scale = part, 2

    def __len__(self):
        return len(self.part)

    def __getitem__(self, index):
        features, *rest = self.part[index]
        return features * self.scale, *rest


class Folder(Dataset):
    def __init__(self, numbers):
        self.files = [f"/data/images/{number}.png" for number in numbers]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        number = int(self.files[index][13:-4])
        return torch.randn(6, generator=generator(number)), number % 4, number


class Fold(Dataset):
    def __init__(self, picked):
        self.features, self.picked = Rows(128).features.numpy(), np.array(picked)

    def __len__(self):
        return len(self.picked)

    def __getitem__(self, index):
        return self.features[self.picked[index]], 0, int(self.picked[index])


SPLITS = {
    "wrapped for a transform": lambda part: {"dataset": Transformed(Subset(Rows(128), part))},
    "built twice": lambda part: {"dataset": Subset(Transformed(Rows(128)), part)},
    "joined": lambda part: {"dataset": ConcatDataset([Folder(part[:10]), Folder(part[10:])])},
    "a listing": lambda part: {"dataset": Folder(part)},
    "an array and indices": lambda part: {"dataset": Fold(part)},
    "samplers": lambda part: {"dataset": Rows(128), "sampler": SubsetRandomSampler(part)},
}


@pytest.mark.parametrize("name", SPLITS)
def test_split_leak_in_datasets_that_are_wrapped_or_built_twice(launch, name):
    def job(seed):
        order = torch.randperm(128, generator=generator(seed)).tolist()
        train, val = (DataLoader(batch_size=8, **SPLITS[name](part)) for part in (order[:96], order[96:]))
        fit(Validating(), train, val, max_epochs=1)

    assert launch(lambda: job(rank())).finding("split-leak")["severity"] == "error"
    assert launch(lambda: job(0)).quiet().status("split-leak") == "passed"


@pytest.mark.parametrize(("fewer", "severity"), [(1, "warning"), (20, "error")])
def test_mismatched_dataset_is_one_finding(launch, fewer, severity):
    run = launch(lambda: trained(Classifier(), shuffled(96 - fewer * rank())))
    causes = [f for f in run.findings(least="warning") if not f["caused_by"]]
    assert [(f["rule"], f["severity"]) for f in causes] == [("mismatched-dataset", severity)]
    assert causes[0]["ranks"] == {"0": "96 items", "1": f"{96 - fewer} items"}


def test_mismatched_dataset_in_validation_points_to_its_loader(launch):
    class Model(Validating):
        def val_dataloader(self):
            return held_out(32 - rank())

    finding = launch(lambda: trained(Model())).finished().finding("mismatched-dataset")
    assert finding["subject"] == "validation loader 0" and "def val_dataloader" in source_at(finding)


def test_ranks_with_data_of_their_own_may_differ_in_length(launch):
    def job():
        loader = DataLoader(Rows(48 - rank(), first=100 * rank()), 8, shuffle=True)
        trained(Classifier(), loader, use_distributed_sampler=False)

    assert not launch(job).quiet().findings("mismatched-dataset")


def test_the_former_ids_cover_a_mismatched_dataset(launch):
    launch(lambda: trained(Classifier(), shuffled(96 - rank()), guarded={"ignore": "overlapping-shards"})).quiet()
    launch(lambda: trained(Classifier(), shuffled(96 - 20 * rank()), **FIX)).finished()
    alone = launch(lambda: fit(Classifier(), shuffled(96 - 20 * rank()), stock=True, callbacks=[guard.HangGuard()]))
    assert alone.stopped().finding("uneven-batches")
