import pytest
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from support.jobs import Classifier, evaluating, fit, held_out, make_trainer
from support.ranks import rank, world
from torchmetrics.functional.classification import binary_f1_score

MEAN_ID = 5015.5  # of held_out()


def logged(model, size=32):
    return make_trainer().test(model, held_out(size))[0]


def all_are(value):
    return lambda results: results == [pytest.approx(value)] * len(results)


def log_ids(**options):
    return lambda model, batch: model.log("ids", batch[2].double().mean(), batch_size=len(batch[2]), **options)


def test_sync_dist(prove):
    def job(fixed):
        return logged(evaluating(log_ids(sync_dist=fixed)))

    prove("unsynced-metric", job, "pass sync_dist=True to self.log", all_are({"ids": MEAN_ID}), at='log("ids"')


def test_a_count_is_summed(prove):
    def job(fixed):
        options = {"sync_dist": True, "reduce_fx": "sum"} if fixed else {}
        return logged(evaluating(end=lambda m: m.log("odd", float(sum(i % 2 for i in m.seen["val0"])), **options)))

    prove("unsynced-metric", job, 'add reduce_fx="sum" if it is a count', all_are({"odd": 16}))


def test_a_score_as_a_torchmetrics_object(prove, like_one_process):
    def job(fixed):
        def step(model, batch):
            guess, truth = (batch[0][:, 0] > 0).long(), (batch[1] == 0).long()
            model.score.update(guess, truth)
            model.log("f1", model.score if fixed else binary_f1_score(guess, truth), batch_size=8)

        return logged(evaluating(step, score=torchmetrics.F1Score("binary")))

    prove("unsynced-metric", job, "update a torchmetrics object in the step", like_one_process(lambda: job(True)))


@pytest.mark.parametrize(
    ("faulty", "printed"),
    [({}, "pass sync_dist=True"), ({"sync_dist": True, "rank_zero_only": True}, "drop rank_zero_only=True")],
)
def test_a_synced_monitor(prove, faulty, printed):
    def job(fixed):
        model, saver = evaluating(log_ids(**{"sync_dist": True} if fixed else faulty)), ModelCheckpoint(monitor="ids")
        fit(model, None, held_out(), callbacks=[saver], enable_checkpointing=True)
        return float(saver.best_model_score)

    prove("unsynced-monitor", job, printed, all_are(MEAN_ID), at='log("ids"')


def test_keys_in_one_order(prove):
    values = {"large": 100.0, "tiny": 1.0}

    def job(fixed):
        def step(model, batch):
            names = list(values)[:: -1 if rank() else 1]
            for name in sorted(names) if fixed else names:
                model.log(name, values[name], sync_dist=True, batch_size=8)

        return logged(evaluating(step))

    prove("mismatched-log-keys", job, "sort any dict or set", all_are(values), at="model.log(name")


def test_a_key_on_every_rank(prove):
    def job(fixed):
        def step(model, batch):
            if rank():
                model.log("rare", 3.0, sync_dist=True, batch_size=8)
            elif fixed:
                model.log("rare", 0.0, sync_dist=True, batch_size=0)

        assert logged(evaluating(step)) == {"rare": 3}

    prove("mismatched-log-keys", job, "log 0.0 with batch_size=0", at='"rare", 3.0')


def test_a_mean_metric(prove):
    def job(fixed):
        def step(model, batch):
            model.mean.update(1.0, weight=2 + rank())
            model.log("one", model.mean if fixed else 1.0, sync_dist=True, batch_size=2 + rank())

        return logged(evaluating(step, mean=torchmetrics.MeanMetric()), 16)

    prove("biased-metric-mean", job, "MeanMetric, updated with weight=batch_size", all_are({"one": 1}), at='"one"')


def test_a_number_of_ranks_that_divides_the_set(prove):
    def job(fixed):
        return logged(evaluating(log_ids(sync_dist=True)), 9)

    prove("padded-evaluation", job, "a number of ranks that divides 9", all_are({"ids": 5004}), fixed_ranks=3)


def test_a_global_value_is_not_summed_again(prove):
    class Model(Classifier):
        def __init__(self, sync):
            super().__init__()
            self.count, self.sync = torchmetrics.SumMetric(), sync

        def test_step(self, batch, index):
            self.count.update(len(batch[0]))

        def on_test_epoch_end(self):
            self.log("count", self.count.compute(), sync_dist=self.sync, reduce_fx="sum")

    def job(fixed):
        return logged(Model(sync=not fixed))

    prove("double-synced-metric", job, "drop sync_dist=True", all_are({"count": 32}), at='self.log("count"')


def test_all_gather_object(prove):
    def job(fixed):
        def end(model):
            names = [f"file{number}" for number in model.seen["val0"]]
            if fixed:
                dist.all_gather_object(parts := [None] * model.trainer.world_size, names)
                model.names = [name for part in parts for name in part]
            else:
                model.names = model.all_gather(names)

        make_trainer().test(model := evaluating(end=end), held_out())
        return len(set(model.names))

    prove("ungathered-objects", job, "all_gather_object(parts := [None] *", all_are(32), at="model.all_gather(names)")


def test_reset_after_compute(prove):
    def job(fixed):
        def end(model):
            model.total = int(model.count.compute())
            if fixed:
                model.count.reset()

        model = evaluating(lambda m, batch: m.count.update(len(batch[0])), end, count=torchmetrics.SumMetric())
        fit(model, None, held_out(16 * world()))
        return model.total

    prove("unreset-metric", job, "call its reset() after compute()", all_are(32))
