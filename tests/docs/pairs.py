"""What the rules' examples take for granted, and the running of one."""

import functools
import itertools
import os
import re
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from support import loops, meshes
from support.jobs import QUIET, Classifier, generator
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils import data as loading
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_ddp_guard as guard

IN_A_PLAIN_LOOP = ("untrained-parameters", "mismatched-batches", "repeated-epoch-order")


def pair_of(rule):
    wrong, right = re.findall(r"(?s)```python\n(.*?)```", rule.example())
    return wrong, right


def points(size, seed=0):
    features = torch.randn(size, 6, generator=generator(seed))
    return TensorDataset(features, features[:, :4].argmax(1))


class Model(Classifier):
    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        if hasattr(self, "accuracy"):
            self.accuracy.update(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)


class BatchNormAct(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Images(TensorDataset):
    def __init__(self, folder):
        super().__init__(*points(64).tensors)
        self.pause = 0.02 * (folder.startswith("/network") and rank())

    def __getitem__(self, index):
        time.sleep(self.pause)
        return super().__getitem__(index)


def rank():
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else 0


def names_for(rule):
    torch.manual_seed(100 + rank())
    model = type("Model", (Model,), {})()
    torch.manual_seed(100 + rank())
    data, val_data = points(4096 if rule == "scaling-efficiency" else 96), points(32, seed=1)
    modules = {"torch": torch, "nn": nn, "F": F, "dist": dist, "torchmetrics": torchmetrics, "guard": guard}
    modules |= {"itertools": itertools, "threading": threading, "nullcontext": nullcontext}
    names = vars(loading) | vars(pl.callbacks) | vars(torch.optim.lr_scheduler) | modules | {"__name__": "example"}
    names |= {"model": model, "data": data, "val_data": val_data, "rank": rank(), "world_size": 2, "classes": 4}
    names |= {"loader": DataLoader(data, 8, shuffle=True), "val_loader": DataLoader(val_data, 8)}
    names |= {"Images": Images, "BatchNormAct": BatchNormAct, "folder": "tasks", "rare_class": 0}
    return names | {
        "Trainer": functools.partial(trainer_of, rule),
        "os": SimpleNamespace(listdir=lambda _: ["depth", "edges"][:: 1 - 2 * rank()]),
        "shards": [points(48, seed=2), points(32, seed=3)],
        "disk_is_full": lambda: rank() == 1 and model.global_step == 3,
        "upload_checkpoints": lambda: time.sleep(4 * (model.current_epoch == 1)),
        "split": lambda batch: list(zip(*(part.chunk(4) for part in batch)))[: 2 + 2 * rank()],
        "is_corrupt": lambda _: rank() == 1 and model.global_step == 2,
        "count_tokens": lambda batch: len(batch[0]) + rank(),
        "captions_of": lambda batch: [f"{row[0]:.3f}" for row in batch[0]],
        "list_downloaded_files": lambda: range(96 - rank()),
        "read_manifest": lambda: range(96),
        "Files": functools.partial(Subset, data),
        "balanced_indices": [*range(16)] * 2 + [*range(16, 80)],
    }


def trainer_of(rule, **given):
    usual = QUIET | {
        "devices": 2,
        "strategy": "ddp",
        "max_epochs": 2,
        "enable_checkpointing": rule == "resume-replays-data",
    }
    if given.pop("sync_batchnorm", False):  # Lightning refuses the flag on CPUs, and takes its plugin
        given["plugins"] = [pl.plugins.TorchSyncBatchNorm()]
    usual |= {"strategy": "auto"} if given.get("devices") == 1 else {}
    return pl.Trainer(**usual | ({"max_steps": 8} if rule == "scaling-efficiency" else {}) | given)


def prepare(rule, names):
    """What one example alone needs."""
    model, labels = names["model"], names["data"].tensors[1]
    if rule == "mismatched-config":
        model.loss = lambda batch: sum(
            F.cross_entropy(head(model(batch[0])), batch[1]) for head in model.heads.values()
        )
    elif rule == "uneven-loss-weight":
        labels[1::2][::3], labels[1::2][1::3] = -100, -100
        names["loader"] = DataLoader(names["data"], 8, sampler=loading.DistributedSampler(labels, 2, rank(), False))
    elif rule == "uneven-accumulation":
        model.automatic_optimization = False
    elif rule == "non-finite-loss":
        labels[labels == 0], labels[0] = 1, 0
    elif rule == "mismatched-log-keys":
        names["val_data"].tensors[1][1::2] = 3
    elif rule == "biased-metric-mean":
        names["val_loader"] = DataLoader(points(8, seed=1), 4)
    elif rule == "unreset-metric":
        model.accuracy = torchmetrics.classification.MulticlassAccuracy(4)
    elif rule == "rank-local-state":
        model.register_buffer("center", torch.zeros(4))
    elif rule == "wrong-world-size":
        os.environ.update(TORCHELASTIC_RUN_ID="job", RANK=str(rank()), LOCAL_WORLD_SIZE="2", GROUP_RANK="0")


def execute(code, names):
    """From a file, since some rules read the source. Functions that take `self` become the model's."""
    hooks = "".join(
        f"    {line}\n"
        for function in re.findall(r"(?m)^def .*\n(?:    .*\n)+", code)
        for line in function.splitlines()
    )
    rest = re.sub(r"(?m)^def .*\n(?:    .*\n)+", "", code)
    text = f"class Hooked(type(model)):\n    pass\n{hooks}\n\nmodel.__class__ = Hooked\n{rest}"
    (draft := Path(f"draft{rank()}")).write_text(text)
    file = draft.replace("example.py")
    module = sys.modules["example"] = ModuleType("example")
    vars(module).update(names, __file__=str(file.absolute()), __spec__=None, __loader__=None)
    exec(compile(text, str(file.absolute()), "exec"), vars(module))
    return vars(module)


def in_a_trainer(rule, code):
    prepare(rule, names := names_for(rule))
    names = execute(code, names)
    if ".fit(" not in code and ".test(" not in code:
        (names.get("trainer") or trainer_of(rule)).fit(names["model"], names["loader"], names["val_loader"])


def in_a_plain_loop(rule, code):
    def script():
        model = loops.net() if rule != "repeated-epoch-order" else loops.wrapped()
        names = names_for(rule) | {"model": model, "loader": loops.sharded(), "fully_shard": fully_shard}
        names |= {"parallelize_module": parallelize_module, "plan": {"0": ColwiseParallel(), "2": RowwiseParallel()}}
        optimizer = loops.sgd(model)
        names |= {
            "mesh": meshes.mesh_of(dp=1, tp=2),
            "step": lambda batch: loops.step(optimizer, loops.loss_of(model, batch)),
        }
        exec(code, names)
        if "step(" not in code:
            loops.train(model, names["loader"], names.get("optimizer"))

    loops.watched(script)()


def run(rule, code):
    (in_a_plain_loop if rule in IN_A_PLAIN_LOOP else in_a_trainer)(rule, code)
