"""timm, torchvision, transformers and Hugging Face streams, made from configs and local data."""

import json

import datasets
import lightning.pytorch as pl
import pytest
import timm
import torch
import torchvision
import transformers
from datasets.distributed import split_dataset_by_node
from support.ranks import rank, world
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import lightning_ddp_guard as guard

pytestmark = pytest.mark.filterwarnings("ignore")


class Learner(pl.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def fit(model, loader, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(strategy="ddp_guard", accelerator="cpu", devices=2, max_epochs=3, **quiet, **options)
    trainer.fit(model, loader)


def loud(outcome):
    return [finding["rule"] for finding in outcome.findings(least="warning")]


def classify(make, batch_size=4, **options):
    pl.seed_everything(0)
    data = TensorDataset(torch.randn(4 * batch_size, 3, 32, 32), torch.arange(4 * batch_size) % 5)
    model = Learner(make(), lambda net, batch: cross_entropy(net(batch[0]), batch[1]))
    fit(model, DataLoader(data, batch_size=batch_size), **options)


NETWORKS = {
    "torchvision": lambda: torchvision.models.mobilenet_v3_small(num_classes=5),
    "timm": lambda: timm.create_model("test_efficientnet", num_classes=5),
}


@pytest.mark.parametrize("library", NETWORKS)
def test_batchnorm_on_small_batches_is_caught_and_converting_it_is_quiet(launch, library):
    make = NETWORKS[library]
    assert loud(launch(lambda: classify(make)).finished()) == ["unsynced-batchnorm"]
    converted = launch(lambda: classify(lambda: guard.SyncBatchNorm.convert_sync_batchnorm(make()))).quiet()
    assert converted.status("unsynced-batchnorm") == converted.status("diverged-weights") == "passed"


def test_torchs_conversion_would_drop_timms_activations(launch):
    outcome = launch(lambda: classify(NETWORKS["timm"], sync_batchnorm=True)).stopped()
    assert "BatchNormAct2d" in outcome.finding("lossy-batchnorm-conversion")["message"]


def test_converted_timm_layers_compute_what_one_process_does(launch):
    images = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))

    def job():
        torch.distributed.init_process_group("gloo", rank=rank(), world_size=world())
        torch.manual_seed(0)
        net = NETWORKS["timm"]()
        whole = net(images).chunk(world())[rank()]
        share = guard.SyncBatchNorm.convert_sync_batchnorm(net)(images.chunk(world())[rank()])
        return whole.detach(), share.detach()

    for whole, share in launch(job).finished().results:
        torch.testing.assert_close(share, whole, atol=1e-4, rtol=1e-4)


def language_model():
    pl.seed_everything(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def own_mean(net, batch):
    return net(**batch).loss


def global_mean(net, batch):
    summed = net(**batch, num_items_in_batch=1).loss
    return guard.global_mean(summed, (batch["labels"][:, 1:] != -100).sum())


def sentences(padded):
    """Rank 1's are mostly padding, as after sorting by length."""
    tokens = torch.randint(64, (24, 16), generator=torch.Generator().manual_seed(rank()))
    labels = tokens.clone()
    labels[:, 4:] = -100 if padded and rank() else labels[:, 4:]
    return DataLoader([{"input_ids": t, "labels": label} for t, label in zip(tokens, labels)], batch_size=4)


@pytest.mark.parametrize(
    ("padded", "loss", "rules"),
    [(False, own_mean, []), (True, own_mean, ["uneven-loss-weight"]), (True, global_mean, [])],
)
def test_a_language_models_mean_over_its_own_tokens(launch, padded, loss, rules):
    def job():
        fit(Learner(language_model(), loss), sentences(padded), use_distributed_sampler=False)

    outcome = launch(job).finished()
    assert loud(outcome) == rules
    assert outcome.status("diverged-weights") == outcome.status("rank-local-state") == "passed"


@pytest.mark.parametrize(
    ("split", "told", "rules"),
    [(True, True, []), (False, True, ["duplicated-data"]), (True, False, ["repeated-epoch-order"])],
)
def test_a_shuffled_stream_needs_splitting_and_its_epoch(launch, tmp_path, split, told, rules):
    rows = torch.randint(64, (4, 16, 8), generator=torch.Generator().manual_seed(0)).tolist()
    files = [tmp_path / f"shard{number}.jsonl" for number in range(len(rows))]
    for file, shard in zip(files, rows):
        file.write_text("\n".join(json.dumps({"input_ids": row, "labels": row}) for row in shard))

    def job():
        stream = datasets.IterableDataset.from_generator(read_lines, gen_kwargs={"files": files})
        stream = split_dataset_by_node(stream, rank(), world()) if split else stream
        stream = stream.shuffle(seed=0, buffer_size=16).with_format("torch")
        tell = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda t, _: stream.set_epoch(t.current_epoch))
        fit(Learner(language_model(), own_mean), DataLoader(stream, batch_size=4), callbacks=[tell] * told)

    outcome = launch(job)
    assert loud(outcome.stopped() if rules else outcome.finished()) == rules


def read_lines(files):
    for file in files:
        yield from map(json.loads, file.read_text().splitlines())
