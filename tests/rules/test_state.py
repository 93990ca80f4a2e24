"""BatchNorm, queues and other buffers."""

import pytest
import torch
import torch.nn.functional as F
from support.jobs import FIX, Classifier, Rows, fit, generator, shuffled, trained
from support.ranks import rank, source_at, world
from torch import nn
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard


class NormThenRelu(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).relu()


@pytest.mark.parametrize(
    ("batch", "require", "severity"), [(4, False, "warning"), (16, False, "info"), (16, True, "error")]
)
def test_unsynced_batchnorm(launch, batch, require, severity):
    def job():
        fit(Classifier(nn.BatchNorm1d(12)), shuffled(batch=batch), callbacks=[guard.SyncBatchNormGuard(require)])

    finding = launch(job).finding("unsynced-batchnorm")
    assert (finding["severity"], finding["subject"]) == (severity, "body.1")


def test_frozen_and_converted_batchnorm_are_quiet(launch):
    def job():
        converted = guard.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(12))
        return trained(Classifier(nn.Sequential(nn.BatchNorm1d(12).eval(), converted)), shuffled(batch=4))

    assert launch(job).quiet().status("unsynced-batchnorm") == "passed"


def test_batchnorm_is_judged_by_its_own_input(launch):
    class Frames(Classifier):
        def loss(self, batch):
            return super().loss((batch[0].repeat(8, 1), batch[1].repeat(8)))

    run = launch(lambda: trained(Frames(nn.BatchNorm1d(12)), shuffled(batch=4))).quiet()
    assert "32 samples" in run.finding("unsynced-batchnorm")["message"]


def test_shuffled_batchnorm_is_quiet(launch):
    class Model(Classifier):
        def loss(self, batch):
            with torch.no_grad():
                self.body(guard.gather(batch[0])[rank() :: 2])
            return super().loss(batch)

    assert (
        launch(lambda: trained(Model(nn.BatchNorm1d(12)), shuffled(batch=4))).status("unsynced-batchnorm") == "passed"
    )


@pytest.mark.parametrize(("ranks", "layer"), [(2, nn.BatchNorm1d), (3, NormThenRelu)])
def test_repaired_batchnorm_has_the_gradients_of_one_process(launch, ranks, layer):
    def job():
        rows = Rows(13)
        mine = [rows[i] for i in range(rank(), 13, world())]

        class Model(Classifier):
            def loss(self, batch):
                return guard.global_mean(F.cross_entropy(self(batch[0]), batch[1], reduction="sum"), len(batch[0]))

            def on_before_optimizer_step(self, optimizer):
                self.gradient = torch.cat([p.grad.flatten() for p in self.parameters()])

        model = Model(layer(12))
        trainer = fit(model, DataLoader(mine, 13), use_distributed_sampler=False, **FIX)
        trainer.save_checkpoint("fixed.ckpt")
        assert type(model.body[1]) is layer
        return torch.cat([model.gradient, model.body[1].running_var])

    alone, run = launch(job, ranks=1).results[0], launch(job, ranks=ranks).quiet()
    torch.testing.assert_close(run.results, [alone] * ranks)
    assert run.finding("unsynced-batchnorm")["repaired"]
    assert b"lightning_ddp_guard" not in (run.folder / "fixed.ckpt").read_bytes()
    Classifier(layer(12)).load_state_dict(torch.load(run.folder / "fixed.ckpt", weights_only=True)["state_dict"])


def test_lossy_batchnorm_conversion(launch):
    def job(layer, **options):
        return trained(Classifier(layer(12)), sync_batchnorm=True, **options)

    assert launch(lambda: job(NormThenRelu)).stopped().finding("lossy-batchnorm-conversion")["subject"] == "body.1"
    run = launch(lambda: job(NormThenRelu, **FIX)).quiet()
    assert run.finding("lossy-batchnorm-conversion")["repaired"]
    converted = launch(lambda: trained(guard.SyncBatchNorm.convert_sync_batchnorm(Classifier(NormThenRelu(12)))))
    assert run.results == converted.quiet().results
    # torch's own layer then refuses CPU ranks, as it does without the guard.
    assert launch(lambda: job(nn.BatchNorm1d)).status("lossy-batchnorm-conversion") == "passed"


class Keeper(Classifier):
    def __init__(self, kind, share):
        super().__init__()
        self.kind, self.share = kind, share
        self.register_buffer("at", torch.zeros((), dtype=torch.long))
        start = None if kind == "lazy" else torch.randn(96, 12)
        self.register_buffer("stash", start, persistent=kind != "rebound")

    def loss(self, batch):
        keys = self.body(batch[0]).detach()
        keys, ids = (guard.gather(keys), guard.gather(batch[2])) if self.share else (keys, batch[2])
        if self.stash is None:
            self.stash = torch.zeros(96, 12)
        if self.kind == "rebound":
            self.stash = torch.cat([keys, self.stash])[:96]
        elif self.kind == "by index":
            self.stash[ids] = self.stash[ids].lerp(keys, 0.5)
        elif self.kind == "average":
            self.stash.lerp_(keys.mean(0), 0.1)
        else:
            self.stash[self.at : self.at + len(keys)] = keys
            self.at.add_(len(keys)).remainder_(96)
        return super().loss(batch)


@pytest.mark.parametrize("kind", ["ring", "rebound", "lazy", "by index"])
def test_ungathered_queue_fires_and_its_fix_works(launch, kind):
    finding = launch(lambda: fit(Keeper(kind, share=False))).stopped().finding("ungathered-queue")
    assert finding["subject"] == "stash" and "own 8 keys" in finding["message"]
    assert launch(lambda: trained(Keeper(kind, share=True))).quiet().status("ungathered-queue") == "passed"


def test_independent_queues_are_a_warning(launch):
    run = launch(lambda: trained(Keeper("ring", share=False), guarded={"broadcast_buffers": False})).finished()
    assert [(f["rule"], f["severity"]) for f in run.findings(least="warning")] == [("ungathered-queue", "warning")]


def test_rank_local_state_fires_and_its_fix_works(launch):
    assert launch(lambda: trained(Keeper("average", share=False))).finding("rank-local-state")["subject"] == "stash"
    assert launch(lambda: trained(Keeper("average", share=True))).quiet().status("rank-local-state") == "passed"


def test_a_glob_names_a_queue(launch):
    run = launch(lambda: fit(Keeper("average", share=False), callbacks=[guard.QueueGuard(queues=["st*"])])).stopped()
    assert run.finding("ungathered-queue")["subject"] == "stash"


@pytest.mark.parametrize("registered", [False, True])
def test_a_tensor_attribute_that_differs_from_the_start(launch, registered):
    class Model(Classifier):
        def forward(self, features):
            return super().forward(features @ self.basis) + 0 * self.my_labels[0]

    def job():
        model, basis = Model(), torch.randn(6, 6, generator=generator(rank()))
        model.register_buffer("basis", basis) if registered else setattr(model, "basis", basis)
        model.my_labels = torch.arange(8) + 8 * rank()
        return trained(model)

    subjects = [finding["subject"] for finding in launch(job).findings("rank-local-state")]
    assert subjects == ([] if registered else ["basis"])


def test_outputs_kept_on_the_module_are_quiet(launch):
    class Model(Classifier):
        def on_train_start(self):
            self.history = torch.zeros(0, 4)

        def loss(self, batch):
            self.latest = self(batch[0]).detach()
            self.history = torch.cat([self.history, self.latest])
            return super().loss(batch)

    assert launch(lambda: trained(Model())).quiet().status("rank-local-state") == "passed"


class Tally(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(()))

    def loss(self, batch):
        self.tokens += batch[1].sum()
        return super().loss(batch)

    def on_train_epoch_end(self):
        self.log("tokens", self.all_gather(self.tokens).sum())


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_total_that_is_summed_before_use_is_healthy_unless_it_is_overwritten(launch, overwritten):
    run = launch(lambda: trained(Tally(), guarded={"broadcast_buffers": overwritten})).finished()
    assert ["broadcast_buffers=False" in f["fix"] for f in run.findings(least="warning")] == [True] * overwritten


def test_a_layers_name_hides_no_local_batchnorm(launch):
    class SyncBatchNorm(nn.BatchNorm1d):
        pass

    assert launch(lambda: trained(Classifier(SyncBatchNorm(12)))).finding("unsynced-batchnorm")["subject"] == "body.1"


def test_a_queue_is_located_where_it_is_written(launch):
    assert "self.stash" in source_at(launch(lambda: fit(Keeper("ring", share=False))).finding("ungathered-queue"))
