import time
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from support.jobs import FIX, Classifier, Rows, Validating, evaluating, fit, held_out, make_trainer, shuffled, trained
from support.ranks import rank

import lightning_ddp_guard as guard


def log_mean(sync, name="mean"):
    return lambda model, batch: model.log_dict({name: batch[0].mean()}, sync_dist=sync, batch_size=len(batch[0]))


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_unsynced_metric_fires_and_both_fixes_work(launch, stage):
    def job(sync, **options):
        return getattr(make_trainer(**options), stage)(evaluating(log_mean(sync)), held_out())[0]["mean"]

    finding = launch(lambda: job(False)).finding("unsynced-metric")
    assert (finding["subject"], finding["stage"]) == ("mean", stage) and "sync_dist=True" in finding["fix"]
    truth = [pytest.approx(float(Rows(32, 5000).features.mean()))] * 2
    assert launch(lambda: job(True)).quiet().results == truth
    assert launch(lambda: job(False, **FIX)).quiet().results == truth


def test_a_key_from_the_training_epoch_end_hook(launch):
    class Model(Classifier):
        def on_train_epoch_end(self):
            self.log("ids", float(sum(self.seen[0])))
            self.log("epoch_time", 1.0 + rank())
            self.log("constant", 3.0)
            self.log("mine", float(rank()), rank_zero_only=True)

    run = launch(lambda: trained(Model()))
    graded = {f["subject"]: f["severity"] for f in run.findings("unsynced-metric")}
    assert graded == {"ids": "warning", "epoch_time": "info"}


def test_a_value_is_graded_by_its_source_and_not_by_its_name(launch):
    class Model(Classifier):
        def validation_step(self, batch, index):
            self.log("time_to_event", self.loss(batch), batch_size=8)
            self.log("lap", time.perf_counter() % 1, batch_size=8)

    run = launch(lambda: trained(Model(), None, held_out()))
    graded = {f["subject"]: f["severity"] for f in run.findings("unsynced-metric")}
    assert graded == {"time_to_event": "warning", "lap": "info"}


@pytest.mark.parametrize(("ignore", "kept"), [([], range(10)), (["unsynced-metric:key[0-6]"], range(7, 10))])
def test_many_keys_are_one_finding_and_globs_apply_to_each(launch, ignore, kept):
    def step(model, batch):
        model.log_dict({f"key{number}": batch[0].mean() + number for number in range(10)}, batch_size=8)

    run = launch(lambda: trained(evaluating(step), None, held_out(), guarded={"ignore": ignore}))
    (finding,) = run.findings("unsynced-metric")
    assert finding["subjects"] == [f"key{number}" for number in kept] and "key9" in finding["message"]
    assert run.logs[0].count("warning[unsynced-metric]") == 1


def test_a_score_is_never_averaged(launch):
    run = launch(lambda: trained(evaluating(log_mean(False, "val/F1")), None, held_out(), **FIX))
    finding = run.finding("unsynced-metric")
    assert not finding["repaired"] and "torchmetrics" in finding["fix"] and "sync_dist" not in finding["fix"]


def test_a_torchmetrics_object_that_does_not_sync(launch):
    def step(model, batch):
        model.total.update(batch[2].sum())
        model.log("total", model.total)

    def job(**options):
        model = evaluating(step, total=torchmetrics.SumMetric(sync_on_compute=False))
        return trained(model, None, held_out(), **options)["logged"]["total"]

    assert "sync_on_compute" in launch(job).finding("unsynced-metric")["fix"]
    assert launch(lambda: job(**FIX)).quiet().results == [sum(range(5000, 5032))] * 2


@pytest.mark.parametrize("monitor", [ModelCheckpoint, EarlyStopping])
def test_unsynced_monitor_fires_and_both_fixes_work(launch, monitor):
    def job(sync, **options):
        model, callbacks = evaluating(log_mean(sync)), [monitor(monitor="mean")]
        return trained(model, None, held_out(), callbacks=callbacks, enable_checkpointing=True, **options)

    run = launch(lambda: job(False)).stopped()
    assert [f["rule"] for f in run.findings(least="warning")] == ["unsynced-monitor"]
    assert monitor.__name__ in run.finding("unsynced-monitor")["message"]
    assert not list(run.folder.glob("checkpoints/*"))
    assert launch(lambda: job(True)).quiet().status("unsynced-monitor") == "passed"
    assert launch(lambda: job(False, **FIX)).quiet().finding("unsynced-monitor")["repaired"]


class Plateau(Classifier):
    interval = "epoch"

    def training_step(self, batch, index):
        self.log("watched", 1.0 - rank() * 0.01 * self.global_step)
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "watched", "interval": self.interval}]


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_one_cause_gives_one_story(launch, interval):
    def job(**guarded):
        model = Plateau()
        model.interval = interval
        return trained(model, max_epochs=4, guarded=guarded)

    run = launch(lambda: job(fail_on="never")).finished()
    story = [(f["rule"], f["caused_by"]) for f in run.findings(least="warning")]
    assert story == [(r, "unsynced-monitor" * bool(i)) for i, r in enumerate(STORY)]
    assert run.logs[0].index("error[unsynced-monitor]") < run.logs[0].index("effect of unsynced-monitor")
    first, second = launch(lambda: job(fix=True)).quiet().results
    assert first["weights"] == second["weights"]


STORY = ["unsynced-monitor", "diverged-optimizer", "diverged-weights"]


def log_both(swap, **options):
    def log(model, batch=None):
        for name, value in [("large", 100.0), ("tiny", 1.0)][:: -1 if swap and rank() else 1]:
            model.log(name, value, sync_dist=True, batch_size=8, **options)

    return log


@pytest.mark.parametrize("where", ["step", "end", "each step"])
def test_mismatched_log_keys_in_another_order(launch, where):
    def job(swap):
        log = log_both(swap, on_step=True, on_epoch=False) if where == "each step" else log_both(swap)
        return trained(evaluating(**{where.split()[-1]: log}), None, held_out())

    assert "orders" in launch(lambda: job(True)).stopped().finding("mismatched-log-keys")["message"]
    assert launch(lambda: job(False)).quiet().status("mismatched-log-keys") == "passed"


def test_an_extra_key_and_its_fix(launch):
    def job(everywhere):
        def step(model, batch):
            if rank() or everywhere:
                model.log("rare", float(rank()), sync_dist=True, batch_size=8 * rank())

        return trained(evaluating(step), None, held_out())["logged"]

    assert launch(lambda: job(False)).stopped().finding("mismatched-log-keys")["subject"] == "rare"
    assert launch(lambda: job(True)).quiet().results == [{"rare": 1}] * 2


@pytest.mark.parametrize("fix", [False, True])
def test_a_progress_bar_that_reduces_early_on_rank_zero(launch, fix):
    class Model(Classifier):
        def training_step(self, batch, index):
            self.log("loss", self.loss(batch), on_epoch=True, sync_dist=True, prog_bar=True, batch_size=8)
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log("late", 2.0 + rank(), sync_dist=True)

    options = {"callbacks": [TQDMProgressBar()], "enable_progress_bar": True, "guarded": {"fix": fix}}
    run = launch(lambda: trained(Model(), **options)).quiet()
    assert run.results[0]["logged"]["late"] == 2.5
    assert run.status("mismatched-log-keys") == "passed" and "no longer audited" not in run.logs[0]


def test_biased_metric_mean_fires_and_is_repaired(launch):
    def job(extra, **options):
        def step(model, batch):
            model.log("one", 1.0, sync_dist=True, batch_size=2 + extra * rank())

        return trained(evaluating(step), None, held_out(16), **options)["logged"]["one"]

    run = launch(lambda: job(1))
    assert run.results == [1.25] * 2 and "25.00%" in run.finding("biased-metric-mean")["consequence"]
    assert launch(lambda: job(2)).quiet().status("biased-metric-mean") == "passed"
    assert launch(lambda: job(1, **FIX)).quiet().results == [1, 1]


def scored():
    def step(model, batch):
        scores = model(batch[0]).softmax(1)
        model.auroc.update(scores[:, 0], (batch[1] == 0).long())
        model.log("auroc", model.auroc)
        model.log("accuracy", (scores.argmax(1) == batch[1]).float().mean(), sync_dist=True, batch_size=len(scores))
        model.log("top", scores.max(), sync_dist=True, on_step=True, on_epoch=True, reduce_fx="max")

    model = evaluating(step, auroc=torchmetrics.AUROC("binary"))
    model.register_buffer("broadcast_at_the_first_forward", torch.ones(1))
    return model


@pytest.mark.parametrize(("ranks", "size"), [(2, 21), (2, 17), (3, 25), (3, 22), (3, 2)])
def test_repaired_evaluation_equals_one_process(launch, ranks, size):
    def job(**options):
        model = scored()
        logged = make_trainer(**options).test(model, held_out(size))[0]
        return logged, model.seen.get("val0", [])

    (alone, _), *_ = launch(job, ranks=1).results
    assert launch(job, ranks=ranks).finding("padded-evaluation")["severity"] == "warning"
    run = launch(lambda: job(**FIX), ranks=ranks).quiet()
    assert run.finding("padded-evaluation")["repaired"]
    assert [logged for logged, _ in run.results] == [pytest.approx(alone)] * ranks
    assert sorted(i for _, ids in run.results for i in ids) == list(range(5000, 5000 + size))


def test_repaired_evaluation_in_fit_with_several_loaders_and_an_empty_rank(launch):
    def job(**options):
        callbacks = [ModelCheckpoint(monitor="val_loss/dataloader_idx_1")]
        loaders = [held_out(17, num_workers=1, persistent_workers=True), held_out(1), held_out(16)]
        options |= {"callbacks": callbacks, "enable_checkpointing": True, "num_sanity_val_steps": 2}
        return trained(Validating(lr=0), shuffled(), loaders, **options)["logged"]

    assert launch(lambda: job(**FIX)).quiet().results == [pytest.approx(launch(job, ranks=1).results[0])] * 2


@pytest.mark.parametrize("collective", ["all_gather", "gather"])
def test_the_repair_declines_where_uneven_batches_could_hang(launch, collective):
    def job():
        class Own(Classifier):
            def validation_step(self, batch, index):
                self.all_gather(batch[0])

        class Block(Classifier):
            def validation_step(self, batch, index):
                guard.gather(batch[0])

        return trained(Own() if collective == "all_gather" else Block(), None, held_out(17), **FIX)

    assert "declined" in launch(job).finished().finding("padded-evaluation")["fix"]


def test_a_set_that_divides_is_not_padded(launch):
    assert launch(lambda: trained(Validating(), None, held_out(22))).quiet().status("padded-evaluation") == "passed"


@pytest.mark.parametrize("reset", ["never", "end", "first batch"])
def test_unreset_metric(launch, reset):
    def step(model, batch):
        if reset == "first batch" and int(batch[2][0]) == 5000 + rank():
            model.count.reset()
        model.count.update(len(batch[0]))
        model.batch_value(batch[0].mean())

    def end(model):
        model.best.update(model.count.compute())
        model.log("best", model.best.compute())
        if reset == "end":
            model.count.reset()

    def job():
        metrics = {"count": torchmetrics.SumMetric(), "best": torchmetrics.MaxMetric()}
        fit(evaluating(step, end, batch_value=torchmetrics.MeanMetric(), **metrics), None, held_out())

    subjects = [finding["subject"] for finding in launch(job).finished().findings("unreset-metric")]
    assert subjects == (["count"] if reset == "never" else [])


class Counting(Classifier):
    def __init__(self):
        super().__init__()
        self.count, self.mine = torchmetrics.SumMetric(), 0

    def test_step(self, batch, index):
        self.count.update(len(batch[0]))
        self.mine += len(batch[0])

    def everyones(self):
        return self.all_gather(self.mine).sum().float()

    def on_test_epoch_end(self):
        reduced = torch.tensor(float(self.mine))
        torch.distributed.all_reduce(reduced)
        totals = {"computed": self.count.compute(), "local": float(self.mine)}
        self.log("helper", self.everyones(), sync_dist=True, reduce_fx="sum")
        self.log("reduced", reduced, sync_dist=True, reduce_fx=torch.sum)
        self.log("computed", totals["computed"], sync_dist=True, reduce_fx="sum")
        self.log("local", totals["local"], sync_dist=True, reduce_fx="sum")
        self.log("share", self.mine / self.everyones(), sync_dist=True, reduce_fx="sum")
        self.log("averaged", self.everyones(), sync_dist=True)


def test_double_synced_metric_names_the_keys_that_are_too_large(launch):
    run = launch(lambda: make_trainer().test(Counting(), held_out())[0]).finished()
    too_large = {name for name, value in run.results[0].items() if value == 64}
    assert set(run.finding("double-synced-metric")["subjects"]) == too_large == {"helper", "reduced", "computed"}


GATHERED = {
    "strings beside scores": (lambda batch: {"score": batch[0], "name": [str(i) for i in batch[2].tolist()]}, True),
    "results by id": (lambda batch: {int(i): row for i, row in zip(batch[2], batch[0])}, True),
    "paths": (lambda batch: [Path(f"{i}.png") for i in batch[2].tolist()], True),
    "a label that all ranks share": (lambda batch: {"score": batch[0], "split": "val"}, False),
    "numbers": (lambda batch: batch[2].tolist(), False),
}


@pytest.mark.parametrize("name", GATHERED)
def test_ungathered_objects(launch, name):
    make, fires = GATHERED[name]
    run = launch(lambda: make_trainer().test(evaluating(lambda m, batch: m.all_gather(make(batch))), held_out()))
    assert run.finished().status("ungathered-objects") == ("fired" if fires else "passed")
