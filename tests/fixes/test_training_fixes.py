import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.jobs import Classifier, Manual, Rows, Scheduled, fit, generator, shuffled, trained
from support.loops import net, sgd, train, watched
from support.meshes import fsdp
from support.ranks import rank, world
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader

import lightning_ddp_guard as guard


def weights(model, **options):
    """After steps on the same global batches of 16, whatever the number of ranks."""
    rows = Rows(64)
    loader = DataLoader([rows[i] for i in range(rank(), 64, world())], 16 // world())
    return trained(model, loader, **{"use_distributed_sampler": False, "max_epochs": 1} | options)["weights"]


def agree(results):
    return results[0] == results[1]


def test_converted_batchnorm(prove, like_one_process):
    def job(fixed):
        model = Classifier(nn.BatchNorm1d(12))
        return weights(guard.SyncBatchNorm.convert_sync_batchnorm(model) if fixed else model)

    prove("unsynced-batchnorm", job, "convert_sync_batchnorm(model)", like_one_process(lambda: job(False)))


def test_a_conversion_that_keeps_the_subclass(prove):
    class NormThenRelu(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    def job(fixed):
        model = Classifier(NormThenRelu(12))
        weights(guard.SyncBatchNorm.convert_sync_batchnorm(model) if fixed else model, sync_batchnorm=not fixed)
        assert model.eval().body[1](-torch.ones(2, 12)).min() == 0

    prove("lossy-batchnorm-conversion", job, "leave sync_batchnorm off and call lightning_ddp_guard.SyncBatchNorm")


class Keeper(Classifier):
    def __init__(self, update, fixed):
        super().__init__()
        self.update, self.share = update, guard.gather if fixed else lambda keys: keys
        self.register_buffer("kept", torch.zeros(64, 6))

    def loss(self, batch):
        self.update(self, self.share(batch[0]))
        return super().loss(batch)

    def weights(self):
        return self.kept.sum(0).tolist()


def enqueue(model, keys):
    model.kept[model.global_step * len(keys) :][: len(keys)] = keys


def test_a_queue_of_gathered_keys(prove, like_one_process):
    def job(fixed):
        return weights(Keeper(enqueue, fixed))

    prove("ungathered-queue", job, "enqueue lightning_ddp_guard.gather(keys)", like_one_process(lambda: job(False)))


def test_a_centre_of_gathered_values(prove, like_one_process):
    def job(fixed):
        return weights(Keeper(lambda model, keys: model.kept.lerp_(keys.mean(0), 0.1), fixed))

    prove("rank-local-state", job, "from lightning_ddp_guard.gather(values)", like_one_process(lambda: job(False)))


def test_a_registered_attribute(prove):
    class Model(Classifier):
        def forward(self, features):
            return super().forward(features @ self.basis)

    def job(fixed):
        model, basis = Model(), torch.randn(6, 6, generator=generator(rank()))
        model.register_buffer("basis", basis) if fixed else setattr(model, "basis", basis)
        fit(model)
        return model.basis.tolist()

    prove("rank-local-state", job, "self.register_buffer(name, tensor)", agree)


def test_the_rate_that_is_printed(prove):
    def job(fixed):
        recipe = guard.LRScalingGuard(0.01, 8, "linear")
        return trained(Classifier(lr=0.02 if fixed else 0.01), callbacks=[recipe])["rate"] / (8 * world())

    prove("unscaled-lr", job, "set the peak learning rate to 0.02", lambda each_sample: each_sample == [0.01 / 8] * 2)


def test_a_schedule_of_the_estimated_length(prove):
    def job(fixed):
        def make(optimizer):
            steps = model.trainer.estimated_stepping_batches if fixed else 4 * len(shuffled())
            return schedules.CosineAnnealingLR(optimizer, steps)

        return trained(model := Scheduled(make), max_epochs=4)["rate"]

    printed = "self.trainer.estimated_stepping_batches as it stands"
    prove("schedule-length-mismatch", job, printed, lambda last_rates: max(last_rates) < 1e-9)


def test_a_window_that_divides_the_epoch(prove, like_one_process):
    def job(fixed):
        return weights(Classifier(), accumulate_grad_batches=4 if fixed else 8)

    one_step = like_one_process(lambda: trained(Classifier(), shuffled(64, 64), max_epochs=1)["weights"])
    prove("short-accumulation-window", job, "use a window that divides 4", one_step)


def test_a_gather_with_gradients(prove, like_one_process):
    def job(fixed):
        class Model(Classifier):
            def loss(self, batch):
                z = F.normalize(self(batch[0]))
                everyone = guard.gather(z) if fixed else self.all_gather(z).flatten(0, 1)
                return (z @ everyone.T).logsumexp(1).mean()

        return weights(Model())

    right = like_one_process(lambda: job(True))
    prove("gather-without-gradient", job, "use lightning_ddp_guard.gather(x)", right, at="self.all_gather(z)")


class Tokens(Classifier):
    """Odd samples, and those of every second batch, mostly have no target."""

    def __init__(self, mean):
        super().__init__()
        self.mean = mean

    def loss(self, batch):
        ids = batch[2]
        labels = batch[1].masked_fill((ids % 16 > 3) & ((ids % 2 == 1) | (ids // 16 % 2 == 1)), -100)
        if self.mean is None:
            return F.cross_entropy(self(batch[0]), labels)
        return self.mean(F.cross_entropy(self(batch[0]), labels, reduction="sum"), (labels >= 0).sum())


def test_a_mean_over_all_ranks_targets(prove, like_one_process):
    def job(fixed):
        return weights(Tokens(guard.global_mean if fixed else None))

    printed = "lightning_ddp_guard.global_mean(summed_loss, target_count)"
    prove("uneven-loss-weight", job, printed, like_one_process(lambda: job(False)))


@pytest.mark.parametrize("window", [2, 3], ids=["whole windows", "a short last window"])
def test_a_mean_over_all_micro_batches_targets(prove, like_one_process, window):
    class Fixed(Tokens):
        def on_before_optimizer_step(self, optimizer):
            self.mean.rescale(optimizer, self.trainer.accumulate_grad_batches)

    def job(fixed):
        model = Fixed(guard.AccumulatedMean()) if fixed else Tokens(None)
        return weights(model, accumulate_grad_batches=window, gradient_clip_val=0.5)

    def large_batches():
        return trained(Tokens(None), DataLoader(Rows(64), 16 * window), max_epochs=1, **options)["weights"]

    options = {"use_distributed_sampler": False, "gradient_clip_val": 0.5}
    printed = "call mean.rescale(optimizer, self.trainer.accumulate_grad_batches) in on_before_optimizer_step"
    prove("uneven-loss-weight", job, printed, like_one_process(large_batches))


def test_pieces_that_count_alike(prove, like_one_process):
    def job(fixed):
        class Model(Manual):
            def training_step(self, batch, index):
                pieces = list(DataLoader(Rows(16), 4))
                mine = pieces if world() == 1 else [pieces[:1], pieces[1:]][rank()]
                divisor = self.all_gather(len(mine)).float().mean() if fixed else len(mine)
                (optimizer := self.optimizers()).zero_grad()
                for piece in mine:
                    with optimizer.toggle_model(sync_grad=piece is mine[-1]):
                        self.manual_backward(self.loss(piece) / divisor)
                optimizer.step()

        return weights(Model())

    printed = "divide each loss by the mean number of pieces over the ranks"
    prove("uneven-accumulation", job, printed, like_one_process(lambda: job(False)))


def test_a_loss_that_stays_finite(prove):
    def job(fixed):
        class Model(Classifier):
            def loss(self, batch):
                mask = torch.full((8,), (rank(), self.global_step) != (1, 2))
                total = (F.cross_entropy(self(batch[0]), batch[1], reduction="none") * mask).sum()
                return total / (mask.sum().clamp(min=1) if fixed else mask.sum())

        return sum(trained(Model())["weights"])

    prove("non-finite-loss", job, "masks that can leave no target", lambda sums: all(map(math.isfinite, sums)))


def test_a_write_from_gathered_data(prove):
    def job(fixed):
        class Model(Classifier):
            def on_train_batch_end(self, outputs, batch, index):
                self.head.bias.data += 0.01 * (guard.gather(batch[0]) if fixed else batch[0]).mean()

        return weights(Model())

    prove("diverged-weights", job, "give it the same input everywhere (lightning_ddp_guard.gather)", agree)


def test_manual_backward(prove):
    def job(fixed):
        class Model(Manual):
            def training_step(self, batch, index):
                self.optimizers().zero_grad()
                if fixed:
                    self.manual_backward(self.loss(batch))
                else:
                    self.loss(batch).backward()
                self.optimizers().step()

        return weights(Model())

    prove("unsynced-gradients", job, "call self.manual_backward(loss)", agree, at=".backward()")


def test_a_rate_of_zero_in_place_of_freezing(prove):
    def job(fixed):
        class Model(Classifier):
            def configure_optimizers(self):
                body = {"params": self.body.parameters(), "lr": 0 if fixed else 0.05}
                return torch.optim.SGD([body, {"params": self.head.parameters()}], lr=0.05)

            def on_train_epoch_start(self):
                if self.current_epoch == 1:
                    self.body.requires_grad_(True)
                    self.optimizers().param_groups[0]["lr"] = 0.05

        model = Model()
        model.body.requires_grad_(fixed)
        return weights(model, max_epochs=2)

    prove(
        "unsynced-gradients",
        job,
        "leave them trainable until then, and hold them still with a learning rate of 0",
        agree,
    )


def test_an_extra_step_through_the_wrapper(prove):
    def job(fixed):
        class Model(Classifier):
            def on_train_epoch_end(self):
                batch, optimizer = next(iter(self.trainer.train_dataloader)), self.trainer.optimizers[0]
                optimizer.zero_grad()
                scores = self.trainer.strategy.model(batch[0]) if fixed else self(batch[0])
                F.cross_entropy(scores, batch[1]).backward()
                optimizer.step()

        return weights(Model(), max_epochs=2)

    prove("unsynced-gradients", job, "through the DDP wrapper, self.trainer.strategy.model(...)", agree)


def test_a_hook_that_reduces(prove):
    def keeps_its_own(state, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def job(fixed):
        model, hook = Classifier(), allreduce_hook if fixed else keeps_its_own
        model.on_train_start = lambda: model.trainer.strategy.model.register_comm_hook(None, hook)
        return weights(model)

    prove("unsynced-gradients", job, "have the hook all-reduce its bucket", agree)


def test_gradients_changed_by_shared_values(prove):
    def job(fixed):
        class Model(Classifier):
            def on_after_backward(self):
                self.head.bias.grad *= 2 if fixed else 2 + rank()

        return weights(Model())

    prove("unsynced-gradients", job, "change them only by values that all ranks share", agree, at="bias.grad *=")


def test_a_rate_from_a_shared_value(prove):
    def job(fixed):
        class Model(Classifier):
            def on_train_batch_start(self, batch, index):
                spread = self.all_gather(batch[0].std()).mean() if fixed else batch[0].std()
                self.optimizers().param_groups[0]["lr"] = 0.05 / float(spread)

        return weights(Model())

    prove("diverged-optimizer", job, "from shared values (sync_dist=True, self.all_gather)", agree)


def test_tensors_in_one_order(prove):
    def job(fixed):
        model, names = Classifier(), ["a", "b"][:: -1 if rank() else 1]
        for name in sorted(names) if fixed else names:
            model.register_buffer(name, torch.tensor([float(ord(name))]))
        fit(model)
        return int(model.a)

    prove("mismatched-config", job, "sort any set or listing", lambda values: values == [ord("a")] * 2)


def test_an_optimizer_made_after_sharding(prove):
    def job(fixed):
        def script():
            model = net()
            early = sgd(model)
            before = weights_of_shards(fsdp(model))
            return weights_of_shards(train(model, optimizer=sgd(model) if fixed else early)) != before

        return watched(script)()

    prove("untrained-parameters", job, "after", all)


def weights_of_shards(model):
    return [tensor.to_local().tolist() for tensor in model.parameters()]
