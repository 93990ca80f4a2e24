import os
import pdb
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from support.faults import At, forever
from support.jobs import FIX, Classifier, Feed, Rows, Validating, fit, held_out, trained
from support.ranks import rank
from torch.utils.data import DataLoader

BRIEF = {"hang_timeout": 1.5}


def sized(extra):
    return DataLoader(Rows(48 + extra * rank(), first=100 * rank()), 8, shuffle=True)


def stream(extra):
    return DataLoader(Feed(48 + extra * rank(), first=100 * rank(), by_rank=False), 8)


def test_unequal_lengths_are_reported_before_the_first_batch(launch):
    def job():
        model = Classifier()
        with pytest.raises(RuntimeError, match="uneven-batches"):
            fit(model, sized(16), use_distributed_sampler=False)
        return model.seen

    run = launch(job).finished()
    assert run.results == [{}, {}] and run.finding("uneven-batches")["ranks"] == {"0": "6 batches", "1": "8 batches"}


@pytest.mark.parametrize("extra", [16, -16])
def test_a_stream_that_runs_out(launch, extra):
    run = launch(lambda: fit(Classifier(), stream(extra), max_epochs=1)).stopped()
    assert run.finding("uneven-batches")["ranks"]["1" if extra > 0 else "0"] == "goes on"


def test_lengths_that_never_matter_are_quiet(launch):
    launch(lambda: trained(Classifier(), sized(16), use_distributed_sampler=False, max_steps=4)).quiet()
    assert (
        launch(lambda: trained(Classifier(), stream(16), limit_train_batches=5)).quiet().status("uneven-batches")
        == "passed"
    )


@pytest.mark.parametrize("make", [sized, stream])
def test_the_repair_ends_epochs_together(launch, make):
    def job():
        options = {"use_distributed_sampler": False, "accumulate_grad_batches": 4, "enable_checkpointing": True}
        return trained(Validating(), make(16), held_out(), **options, **FIX)

    run = launch(job, ranks=3).quiet()
    assert [[len(ids) for ids in result["seen"].values()] for result in run.results] == [[48, 48]] * 3
    assert run.results[0]["weights"] == run.results[2]["weights"] and "val_loss" in run.results[2]["logged"]
    assert "after 6 batches. That left 6 batches" in run.finding("uneven-batches")["message"]


class GathersAlone(Classifier):
    def on_train_epoch_end(self):
        if rank() == 0:
            self.all_gather(1.0)


def test_a_proven_deadlock_ends_every_rank(launch):
    run = launch(lambda: fit(GathersAlone(), guarded=BRIEF), ranks=3)
    assert all(code == 1 or error == "DDPGuardError" for code, error in zip(run.exit_codes, run.errors))
    places = run.finding("collective-mismatch")["ranks"]
    assert "all_gather" in places["0"] and "test_hangs.py" in places["0"] and "on_train_epoch_end" in places["0"]
    assert "broadcast" in places["1-2"] and "epoch 1" in places["1-2"]


def until_reported(rule):
    def wait():
        report = os.path.join(os.environ["DDP_GUARD_REPORT_DIR"], "report.json")
        while f'"rule": "{rule}"' not in open(report).read():  # noqa: SIM115
            time.sleep(0.05)

    return wait


def test_never_leaves_a_deadlock_to_the_process_groups_timeout(launch):
    run = launch(lambda: fit(GathersAlone(), guarded=BRIEF | {"fail_on": "never", "timeout": timedelta(seconds=7)}))
    assert run.finding("collective-mismatch") and run.errors == ["RuntimeError"] * 2 and run.exit_codes == [0, 0]


@pytest.mark.parametrize("step", [2, 3], ids=["in the all-reduce", "in an audit"])
def test_a_stall_is_reported_and_left_running(launch, step):
    stall = At("on_train_batch_end", 1, step + 1, until_reported("stalled-rank"))
    run = launch(lambda: trained(Classifier(), callbacks=[stall], guarded=BRIEF | {"fail_on": "warning"})).finished()
    finding = run.finding("stalled-rank")
    assert (finding["subject"], finding["severity"]) == ("rank 1", "warning")
    assert f"epoch 0, batch {step}" in finding["ranks"]["1"] and "test_hangs.py" in finding["ranks"]["1"]


def test_abort_ends_a_stall(launch):
    run = launch(
        lambda: fit(
            Classifier(), callbacks=[At("on_train_batch_start", 0, 2, forever)], guarded=BRIEF | {"on_hang": "abort"}
        )
    )
    assert run.finding("stalled-rank")["subject"] == "rank 0" and run.exit_codes[0] == 1
    assert run.exit_codes[1] == 1 or run.errors[1] == "DDPGuardError"


def test_ranks_that_are_slow_together_are_quiet(launch):
    slow = At("on_train_batch_start", None, 2, lambda: time.sleep(4))
    run = launch(lambda: trained(Classifier(), callbacks=[slow], guarded=BRIEF)).quiet()
    assert run.status("stalled-rank") == run.status("collective-mismatch") == "passed"


def test_a_debugger_stop_is_not_a_hang(launch):
    class Thinking(pdb.Pdb):
        def cmdloop(self):
            time.sleep(4)
            self.set_continue()

    def stop():
        Thinking(nosigint=True).set_trace()

    options = {"callbacks": [At("on_train_batch_start", 1, 2, stop)], "guarded": BRIEF | {"on_hang": "abort"}}
    launch(lambda: trained(Classifier(), **options)).quiet()


def fail():
    raise ValueError("a bad file")


def test_the_error_of_one_rank_comes_first(launch):
    run = launch(lambda: fit(Classifier(), callbacks=[At("on_train_batch_start", 2, 2, fail)]), ranks=3)
    assert run.errors == ["RuntimeError", "RuntimeError", "ValueError"]
    for log in run.logs[:2]:
        assert log.index("rank 2 raised ValueError") < log.index("a bad file") < log.index("RuntimeError")
    assert run.report["exception"]["rank"] == 2 and "bad file" not in str(run.report)
    assert run.findings(least="warning") == []


def test_the_error_comes_first_with_save_on_exception(launch):
    def job():
        callbacks = [At("on_train_batch_start", 1, 2, fail), ModelCheckpoint(".", save_on_exception=True)]
        fit(Classifier(), callbacks=callbacks, enable_checkpointing=True, guarded=BRIEF)

    run = launch(job)
    assert run.logs[0].index("rank 1 raised ValueError") < run.logs[0].index("error[collective-mismatch]")
    assert "rank 1 raised ValueError" in run.finding("collective-mismatch")["message"]


def test_an_error_on_all_ranks_gets_no_remark(launch):
    def together():
        dist.barrier()
        fail()

    run = launch(lambda: fit(Classifier(), callbacks=[At("on_train_batch_start", None, 2, together)]))
    assert run.errors == ["ValueError"] * 2 and "raised ValueError" not in "".join(run.logs)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("step", [3, 4], ids=["between audits", "in an audit"])
def test_survivors_say_which_rank_was_killed(launch, victim, step):
    kill = At("on_train_batch_end", victim, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
    run = launch(lambda: fit(Classifier(), callbacks=[kill]), ranks=3)
    assert run.errors == [None if r == victim else "RuntimeError" for r in range(3)]
    assert run.finding("stalled-rank")["message"] == f"Rank {victim} died."


def test_rank_zero_is_known_though_it_freezes_before_the_next_beat_is_read(launch, monkeypatch):
    monkeypatch.setattr("lightning_ddp_guard.peers.heartbeat.Heartbeat.period", 1.0)
    freeze = At("on_train_batch_end", 0, 1, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    run = launch(lambda: fit(Classifier(), callbacks=[freeze], guarded=BRIEF | {"on_hang": "abort"}), frozen=[0])
    assert run.finding("stalled-rank")["ranks"]["0"].startswith("frozen")


@pytest.mark.parametrize("victim", [0, 1])
def test_survivors_say_which_rank_is_frozen(launch, victim):
    freeze = At("on_train_batch_end", victim, 4, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    options = {"callbacks": [freeze], "guarded": BRIEF | {"on_hang": "abort"}}
    run = launch(lambda: fit(Classifier(), **options), frozen=[victim])
    finding = run.finding("stalled-rank")
    assert finding["subject"] == f"rank {victim}" and finding["ranks"][str(victim)].startswith("frozen")
