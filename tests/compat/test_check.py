"""`ddp-guard check` on real Accelerate and a real transformers.Trainer, set up for GPUs."""

import pytest
import torch
from accelerate import Accelerator
from parity.kit import network, points
from preflight.scripts import checked, classify, loud
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def accelerated(reduction):
    accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2, log_with="all")
    net, loader = network(), DataLoader(points(512), 4, shuffle=True, pin_memory=True)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
    for _ in range(1000):
        for inputs, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(classify(model, inputs, labels) * (len(inputs) if reduction == "sum" else 1))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state("state")


@pytest.mark.parametrize(("reduction", "rules", "status"), [("mean", set(), 0), ("sum", {"gradient-scale"}, 1)])
def test_accelerate(reduction, rules, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answers = checked(lambda: accelerated(reduction))
    assert (loud(answers.report().findings), answers.exit_code()) == (rules, status), answers.texts()
    assert list(tmp_path.iterdir()) == []


def test_the_trainer_of_transformers(tmp_path, monkeypatch):
    def job():
        tokens = torch.randint(20, (600, 8), generator=torch.Generator().manual_seed(0))
        data = [{"input_ids": row, "labels": row} for row in tokens]
        arguments = TrainingArguments("out", bf16=True, num_train_epochs=90, eval_strategy="epoch", save_steps=500)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)).cuda()
        Trainer(model, arguments, train_dataset=data[:512], eval_dataset=data[512:]).train()

    monkeypatch.chdir(tmp_path)
    answers = checked(job)
    assert (answers.exit_code(), answers.parity.verdict) == (0, "match"), answers.texts()
    assert list(tmp_path.iterdir()) == []
