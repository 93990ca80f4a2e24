"""Diagnoses from the ranks' statuses."""

from dataclasses import replace

import pytest

from lightning_ddp_guard.checks.hangs.judges.batches import EpochLength, judge_lengths, judge_running_out
from lightning_ddp_guard.checks.hangs.judges.standstill import judge_standstill
from lightning_ddp_guard.core.judge import Settings
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.options import Options
from lightning_ddp_guard.core.status import EpochPlace, IssuedCollective, RankStatus, Wait, Whereabouts
from lightning_ddp_guard.peers.rounds import rounds_to_release

STILL = RankStatus(stage="fit", place="training_step", idle=11)


def issued(*calls, ddp=0, line=9, **fields):
    """A rank whose host has run on to `line`. After its calls came `ddp` collectives that no Python code issued."""
    log = [IssuedCollective(number, name, "", Line("train.py", number)) for number, name in enumerate(("", *calls))]
    where = Whereabouts(line=Line("train.py", line), issued={"0": log})
    return replace(STILL, enqueued={"0": len(calls) + ddp}, whereabouts=where, **fields)


def diagnose(*statuses, **options):
    return judge_standstill(dict(enumerate(statuses)), Settings(Options(hang_timeout=10, **options)))


def test_a_mismatch_is_proven_from_what_was_enqueued_wherever_the_hosts_wait():
    alarm = diagnose(issued("broadcast", "all_reduce", "barrier"), issued("broadcast", "all_gather", line=7))
    assert alarm.fatal and alarm.finding.subject == "all_reduce against all_gather"
    assert alarm.finding.ranks["1"].startswith("issued all_gather at train.py:2")
    assert alarm.finding.ranks["1"].endswith("train.py:7")


def test_a_call_that_meets_ddps_own_collective():
    assert "DDP's own" in diagnose(issued("all_reduce"), issued(ddp=1)).finding.ranks["1"]


@pytest.mark.parametrize(("on_hang", "severity"), [("report", "warning"), ("abort", "error")])
def test_a_rank_that_has_enqueued_less_is_late_and_no_deadlock(on_hang, severity):
    alarm = diagnose(issued("broadcast", "all_reduce"), issued("broadcast"), on_hang=on_hang)
    assert (alarm.finding.rule, alarm.finding.subject, alarm.finding.severity) == ("stalled-rank", "rank 1", severity)
    assert alarm.fatal == (on_hang == "abort")


def test_nothing_is_said_while_a_rank_moves_or_all_are_slow_together():
    assert diagnose(issued("all_reduce"), issued("all_gather", idle=1)) is None
    assert diagnose(issued("all_reduce"), issued("all_reduce")) is None


def test_a_debugger_explains_any_wait():
    assert diagnose(issued("all_reduce"), replace(issued(), whereabouts=Whereabouts(debugger=True))) is None


def test_a_death_ends_only_survivors_that_are_stuck_and_silence_ends_none():
    assert diagnose(issued("all_reduce"), issued(state="dead")).fatal
    assert not diagnose(issued("all_reduce", idle=1), issued(state="dead")).fatal
    silent = diagnose(issued("all_reduce"), issued(silent=60))
    assert "stopped answering" in silent.finding.message and not silent.fatal


def test_a_round_is_let_go_once_the_late_rank_waits_too():
    in_round = issued(round="setup/0/1", wait=Wait.AS_THE_JOB_WOULD)
    assert rounds_to_release({0: in_round, 1: issued("barrier")}, patience=2) == {"setup/0/1"}
    assert rounds_to_release({0: in_round, 1: issued()}, patience=2) == set()


def test_an_epoch_that_ends_on_one_rank():
    def judge(*places):
        return judge_running_out({rank: replace(STILL, training=p) for rank, p in enumerate(places)}, Settings())

    assert "ends on rank 0" in judge(EpochPlace(0, 6, "data"), EpochPlace(0, 7)).finding.message
    assert judge(EpochPlace(0, 6, "data"), EpochPlace(0, 5)) is None
    assert judge(EpochPlace(0, 6, "data"), EpochPlace(1, 7)) is None


@pytest.mark.parametrize(("needed", "found"), [(100, ["uneven-batches"]), (5, [])])
def test_unequal_lengths_matter_only_if_the_run_gets_that_far(needed, found):
    assert [f.rule for f in judge_lengths([EpochLength(6, needed), EpochLength(8, needed)], Settings())] == found
