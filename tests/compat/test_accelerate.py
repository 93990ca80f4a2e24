"""Real Accelerate and a real transformers.Trainer, on tiny models that are made from configs."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.local_sgd import LocalSGD
from accelerate.utils import set_seed
from support.jobs import Feed, Rows, generator
from support.loops import loss_of, loud, net, sgd, sharded, weights_of
from support.ranks import free_port, rank, run_command, source_at
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import lightning_ddp_guard as guard

pytestmark = pytest.mark.filterwarnings("ignore")
transformers.logging.set_verbosity_error()


def launched(script, watch=True, **options):
    def job():
        os.environ.update(RANK=str(rank()), LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], ACCELERATE_USE_CPU="true")
        if watch:
            guard.watch(**options)
        set_seed(0)
        return script()

    return job


def accelerated(loader=None, model=None, prepares=("model", "loader"), called=lambda model: model, accumulation=1):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, loader = model or net(), DataLoader(Rows(200), 8, shuffle=True) if loader is None else loader
    optimizer = accelerator.prepare(sgd(model))
    model = accelerator.prepare(model) if "model" in prepares else model
    loader = accelerator.prepare(loader) if "loader" in prepares else loader
    validation = accelerator.prepare(DataLoader(Rows(37, first=900), 8))
    for _ in range(3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(called(model), batch))
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for batch in validation:
                accelerator.gather_for_metrics(model(batch[0]))
    return weights_of(model)


def with_local_sgd():
    accelerator, model = Accelerator(cpu=True), net()
    model, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(Rows(200), 8, shuffle=True))
    with LocalSGD(accelerator, model, local_sgd_steps=5) as local:
        for batch in loader:
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            local.step()
    return weights_of(model)


class Tokens(torch.utils.data.Dataset):
    def __init__(self, size, seed):
        self.ids = torch.randint(64, (size, 12), generator=generator(seed))

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"input_ids": self.ids[index], "labels": self.ids[index]}


def trained_by_transformers(kind=Trainer, resume=None, **settings):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2))
    usual = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "warmup_steps": 4}
    usual |= {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True, "logging_steps": 3}
    arguments = TrainingArguments("out", **usual | {"eval_strategy": "epoch", "save_strategy": "epoch"} | settings)
    trainer = kind(model, arguments, train_dataset=Tokens(100, 1), eval_dataset=Tokens(21, 2))
    trainer.train(resume)
    return weights_of(model)


def resumed_by_transformers():
    trained_by_transformers(save_strategy="steps", save_steps=18, max_steps=20)
    return trained_by_transformers(resume="out/checkpoint-18")


EVERYTHING = ("repeated-epoch-order", "duplicated-data", "diverged-weights", "unsynced-gradients", "stalled-rank")


@pytest.mark.parametrize(
    ("script", "passes"),
    [
        (accelerated, EVERYTHING),
        (lambda: accelerated(accumulation=3), EVERYTHING),
        (lambda: accelerated(DataLoader(Feed(200, by_rank=False), 8)), EVERYTHING[2:]),  # rank 0 deals them out
        (with_local_sgd, ["duplicated-data"]),
        (trained_by_transformers, EVERYTHING),
        (lambda: trained_by_transformers(gradient_accumulation_steps=4, gradient_checkpointing=True), EVERYTHING),
        (lambda: trained_by_transformers(load_best_model_at_end=True, dataloader_num_workers=1), EVERYTHING),
        (resumed_by_transformers, EVERYTHING),
    ],
)
def test_healthy_jobs_are_quiet_and_unchanged(launch, script, passes):
    run = launch(launched(script), deadline=120).finished()
    assert loud(run) == set(), run.logs[0]
    assert {rule: run.report["checks"][rule] for rule in passes if run.status(rule) != "passed"} == {}
    assert run.results == launch(launched(script, watch=False), deadline=120).finished().results


@pytest.mark.parametrize(
    ("script", "rule", "fix"),
    [
        (lambda: accelerated(prepares=["loader"]), "unsynced-gradients", "accelerator.prepare(model, optimizer)"),
        (lambda: accelerated(called=lambda model: model.module), "unsynced-gradients", "accelerator.prepare(...)"),
        (lambda: accelerated(prepares=["model"]), "duplicated-data", "accelerator.prepare(loader)"),
        (lambda: accelerated(Accelerator(cpu=True) and sharded()), "dropped-samples", "out of accelerator.prepare"),
        (lambda: accelerated(model=net(nn.BatchNorm1d(8))), "unsynced-batchnorm", "lightning_ddp_guard.SyncBatchNorm"),
    ],
)
def test_faults_get_fixes_in_accelerates_words(launch, script, rule, fix):
    run = launch(launched(script, fail_on="never")).finished()
    assert rule in loud(run) and fix in run.finding(rule)["fix"]
    assert run.finding(rule)["location"].startswith(str(Path(__file__).parents[1]))


class GoesAround(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(self.model, inputs, *args, **kwargs)


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 4, shuffle=True)


@pytest.mark.parametrize(
    ("kind", "rule", "fix"),
    [(GoesAround, "unsynced-gradients", "in compute_loss"), (OwnLoader, "duplicated-data", "get_train_dataloader")],
)
def test_faults_get_fixes_in_the_words_of_transformers(launch, kind, rule, fix):
    run = launch(launched(lambda: trained_by_transformers(kind))).stopped()
    assert rule in loud(run) and fix in run.finding(rule)["fix"] and source_at(run.finding(rule))


@pytest.mark.parametrize(("batch", "status"), [(2, "fired"), (32, "passed")])
def test_the_rate_of_transformers_is_held_against_its_global_batch(launch, batch, status):
    script = launched(
        lambda: trained_by_transformers(gradient_accumulation_steps=4), reference_lr=1e-3, reference_batch_size=batch
    )
    run = launch(script)
    assert run.status("unscaled-lr") == status and "global batch 32 (4 x 2 ranks x 4 accumulated)" in run.logs[0]


def test_run_reaches_the_ranks_of_accelerate_launch(tmp_path):
    (tmp_path / "train.py").write_text(
        "from compat.test_accelerate import accelerated\naccelerated(called=lambda model: model.module)\n"
    )
    # Its launcher for several CPU processes needs MPI; this one is torchrun's, and the script then asks for the CPU.
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    command = [Path(sys.executable).with_name("ddp-guard"), "run", "--", *launcher, "train.py"]
    done = run_command(command, tmp_path, {"PYTHONPATH": str(Path(__file__).parents[1])}, deadline=300)
    assert done.returncode == 1 and "error[unsynced-gradients]" in done.stdout, done.stdout
    assert json.loads((tmp_path / "ddp_guard/report.json").read_text())["world_size"] == 2
