import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning, Callback, ModelCheckpoint
from support.jobs import FIX, Classifier, Manual, Validating, fit, held_out, make_trainer, shuffled, trained
from support.ranks import rank, source_at
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook


def flip_a_bit(tensor, place=3):
    tensor.data.view(-1).view(torch.int32)[place] ^= 1


class Flips(Validating):
    culprit, step = 0, 7

    def on_train_batch_start(self, *_):
        if (rank(), self.global_step) == (self.culprit, self.step):
            flip_a_bit(self.frozen, 70_000)

    def setup(self, stage):
        if not hasattr(self, "frozen"):
            self.frozen = nn.Parameter(torch.ones(100_000), requires_grad=False)


def test_one_bit_of_a_frozen_tensor_on_rank_zero(launch):
    run = launch(lambda: fit(Flips()), ranks=3).stopped()
    finding = run.finding("diverged-weights")
    assert finding["subject"] == "frozen"
    assert finding["ranks"] == {"0": "differs from the majority", "1-2": "the majority"}
    assert "by up to 1.19e-07" in finding["message"] and "equal at step 4" in finding["message"]
    assert run.report["weight_audits"][-1] == {"step": 8, "odd": [[0, 0]]}


def test_shared_nans_are_equal_and_ignored_subjects_are_left_out(launch):
    def job():
        model = Flips()
        model.unused = nn.Parameter(torch.full((2,), torch.nan), requires_grad=False)
        return trained(model, guarded={"ignore": "diverged-weights:fro*"})

    assert launch(job).quiet().status("diverged-weights") == "passed"


@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 3}])
def test_no_diverged_checkpoint_replaces_a_good_one(launch, when):
    def job():
        model, saver = Flips(), ModelCheckpoint(".", save_last=True, save_on_exception=True, **when)
        model.culprit, model.step = 1, 8
        with pytest.raises(RuntimeError, match="diverged-weights"):
            fit(model, callbacks=[saver], enable_checkpointing=True)
        return saver.best_model_path

    run = launch(job).finished()
    saved = list(run.folder.glob("*.ckpt"))
    assert {torch.load(path)["global_step"] for path in saved} == {6}
    assert len(saved) == 2 and run.results[0] in map(str, saved)


@pytest.mark.parametrize("change", ["a flip on rank 1", "a load on rank 0"])
def test_a_later_stage_cannot_hide_a_divergence(launch, change):
    def job():
        model = Validating()
        trainer = fit(model)
        if rank() == 1 and "flip" in change:
            flip_a_bit(model.head.weight)
        if rank() == 0 and "load" in change:
            model.load_state_dict(Validating().state_dict())
        trainer.test(model, held_out())

    assert launch(job).finding("diverged-weights")["severity"] == ("error" if "flip" in change else "info")


def test_a_new_model_may_differ_before_the_first_broadcast(launch):
    def job():
        model = Validating()
        nn.init.constant_(model.head.bias, rank())
        make_trainer().validate(model, held_out())

    launch(job).quiet()


class Finetuned(Classifier):
    def __init__(self):
        super().__init__()
        self.backbone = self.body

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.05)


def test_backbone_finetuning_is_caught_and_repaired_before_clipping(launch):
    def job(batch=8, **options):
        callbacks = [BackboneFinetuning(1)]
        return trained(
            Finetuned(), shuffled(16, batch), callbacks=callbacks, gradient_clip_val=0.1, max_epochs=4, **options
        )

    run = launch(job).stopped()
    assert run.finding("unsynced-gradients")["subject"] == "body.0.weight"
    assert run.finding("diverged-weights")["caused_by"] == "unsynced-gradients"
    repaired, alone = launch(lambda: job(**FIX)).quiet(), launch(lambda: job(16), ranks=1).results[0]
    assert [result["weights"] for result in repaired.results] == [pytest.approx(alone["weights"], abs=1e-6)] * 2


class Probe(Callback):
    def __init__(self, average=False):
        torch.manual_seed(0)
        self.layer, self.average = nn.Linear(6, 1), average
        self.optimizer = torch.optim.SGD(self.layer.parameters(), 0.1)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.optimizer.zero_grad()
        self.layer(batch[0]).square().mean().backward()
        for parameter in self.layer.parameters() if self.average else ():
            dist.all_reduce(parameter.grad)
        self.optimizer.step()


def test_a_module_that_a_callback_trains(launch):
    def job(average=False, **options):
        fit(Classifier(), callbacks=[probe := Probe(average)], **options)
        return probe.layer.weight.tolist()

    assert launch(job).stopped().finding("unsynced-gradients")["subject"] == "Probe.layer.weight"
    assert launch(lambda: job(average=True)).quiet().status("unsynced-gradients") == "passed"
    first, second = launch(lambda: job(**FIX)).quiet().results
    assert first == second


def test_a_repair_that_cannot_work_leaves_the_fault_standing(launch):
    class Model(Manual):
        def training_step(self, batch, index):
            self.loss(batch).backward()
            self.optimizers().step()
            self.optimizers().zero_grad()

    finding = launch(lambda: fit(Model(), **FIX)).stopped().finding("unsynced-gradients")
    assert not finding["repaired"] and "manual_backward" in finding["fix"]


def test_diverged_optimizer_settings(launch):
    run = launch(lambda: fit(Classifier(lr=0.1 if rank() == 2 else 0.05)), ranks=3).stopped()
    assert run.finding("diverged-optimizer")["ranks"] == {"0-1": "0.05", "2": "0.1"}
    assert launch(lambda: trained(Classifier())).status("diverged-optimizer") == "passed"


def test_diverged_optimizer_state(launch):
    class Model(Classifier):
        def on_train_batch_start(self, *_):
            if rank() and self.global_step == 2:
                self.optimizers().state[self.head.bias]["momentum_buffer"].add_(1)

    assert launch(lambda: fit(Model())).stopped().finding("diverged-optimizer")["subject"] == "the state of head.bias"


def test_local_sgd_is_skipped_with_the_reason(launch):
    def job():
        state = post_localSGD_hook.PostLocalSGDState(None, None, start_localSGD_iter=2)
        arguments = {"ddp_comm_state": state, "ddp_comm_hook": post_localSGD_hook.post_localSGD_hook}
        return trained(Classifier(), guarded=arguments | {"model_averaging_period": 4})

    assert "local SGD" in launch(job).quiet().report["checks"]["diverged-weights"]["reason"]


def test_tensors_in_another_order(launch):
    def job(reverse):
        model = Classifier()
        for name in sorted("ab", reverse=reverse):
            model.register_buffer(name, torch.zeros(3))
        return trained(model)

    assert set(launch(lambda: job(bool(rank()))).stopped().finding("mismatched-config")["ranks"]) == {"0", "1"}
    assert launch(lambda: job(True)).quiet().status("mismatched-config") == "passed"


def test_trainer_settings_that_differ(launch):
    run = launch(lambda: fit(Classifier(), accumulate_grad_batches=1 + rank())).stopped()
    assert run.finding("mismatched-config")["subject"] == "accumulate_grad_batches"


def test_hyperparameters_are_graded_and_text_stays_out(launch):
    def job():
        model = Classifier()
        model.hparams.update(loss={"margin": 1 + rank()}, seed=rank(), path=f"/hush{rank()}", api_key=87654321 + rank())
        return trained(model)

    run = launch(job).finished()
    graded = {finding["subject"]: finding["severity"] for finding in run.findings("mismatched-config")}
    assert graded == {"loss.margin": "warning", "api_key": "info"}
    assert not any(word in str(run.report) + run.logs[0] for word in ("hush", "8765432"))


def test_a_job_that_calls_manual_backward_is_not_told_to(launch):
    class Model(Manual):
        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.head.bias.grad.add_(rank())
            self.optimizers().step()

    finding = launch(lambda: fit(Model())).stopped().finding("unsynced-gradients")
    assert "manual_backward" not in finding["fix"] and source_at(finding) == "self.head.bias.grad.add_(rank())"
