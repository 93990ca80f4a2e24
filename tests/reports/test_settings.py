"""Settings as people type them work like the clean form, or fail naming the cause."""

import pytest

import lightning_ddp_guard as guard
import lightning_ddp_guard_autoload as autoload
from lightning_ddp_guard.core.options import parse_given, resolve

BOTH = ("unsynced-metric", "unscaled-lr")
TYPED = [
    *(
        ("ignore", text, BOTH)
        for text in [
            "unsynced-metric,unscaled-lr",
            " Unsynced_Metric ,  UNSCALED-LR, ",
            "unsynced-metric unscaled-lr",
            "unsynced-metric;unscaled-lr\r",
            "unsynced-metric\r\nunscaled-lr\r\n",
            "['unsynced-metric', \"unscaled-lr\"]",
            '"unsynced-metric,unscaled-lr"',
            "unsynced\N{EN DASH}metric,\N{NO-BREAK SPACE}unscaled-lr",
        ]
    ),
    ("ignore", "Unsynced_Metric: Val/Loss*", ("unsynced-metric:Val/Loss*",)),
    ("ignore", "stalled-rank:rank 0", ("stalled-rank:rank 0",)),
    ("ignore", "unsynced-metric:top[1,5]", ("unsynced-metric:top[1,5]",)),
    ("ignore", "unsynced-metric unscaled-lr:optimizer 0", ("unsynced-metric", "unscaled-lr:optimizer 0")),
    ("ignore", "unsynced-metric:a unscaled-lr:b", ("unsynced-metric:a", "unscaled-lr:b")),
    ("fix", " Unsynced_Metric\r", ("unsynced-metric",)),
    *(("fix", text, ()) for text in ["0", "False", "NO", " off "]),
    *(("fail_on", text, "warning") for text in ["Warning", " WARNING\r", "'warning'"]),
    *(("every_n_steps", text, 1000) for text in ["1000", "1e3", " 1000.0\r", "1_000"]),
    *(("hang_timeout", text, 0.5) for text in ["0.5", "5e-1", ".5 "]),
    ("on_hang", "Abort\r", "abort"),
    *(("report_dir", text, "my runs/guard") for text in [" my runs/guard\r", '"my runs/guard"']),
]


@pytest.mark.parametrize(("name", "text", "clean"), TYPED)
def test_an_argument_and_its_variable_mean_the_clean_form(monkeypatch, name, text, clean):
    assert getattr(resolve(parse_given(**{name: text})), name) == clean
    monkeypatch.setenv(f"DDP_GUARD_{name.upper()}", text)
    assert getattr(resolve(), name) == clean


@pytest.mark.parametrize("listed", [list(BOTH), BOTH, [" UNSYNCED_METRIC", "unscaled-lr\r"], [",".join(BOTH)]])
def test_rules_as_a_list(listed):
    assert resolve(parse_given(ignore=listed)).ignore == BOTH


@pytest.mark.parametrize("typed", [1, "1", "true", "Yes", " ON\r"])
def test_ways_to_say_yes(monkeypatch, typed):
    assert parse_given(fix=typed) == parse_given(fix=True) != parse_given(fix=False)
    assert guard.SyncBatchNormGuard(require=typed)._settings.require is True
    monkeypatch.setenv("DDP_GUARD", str(typed))
    assert [type(callback) for callback in autoload.callbacks()] == [guard.DDPGuard]


@pytest.mark.parametrize("typed", ["", " ", "0", "False", "no\r", "'off'"])
def test_ways_to_say_no(monkeypatch, typed):
    monkeypatch.setenv("DDP_GUARD", typed)
    assert autoload.callbacks() == []


def test_a_rate_that_yaml_leaves_as_text():
    typed = guard.LRScalingGuard(reference_lr="1e-3", reference_batch_size=" 256", rule="Linear ")
    assert typed._settings == guard.LRScalingGuard(0.001, 256, "linear")._settings


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("ignore", "unsynced-metrics", "Did you mean 'unsynced-metric'"),
        ("fix", "diverged-weights", "has no repair"),
        ("fail_on", "warn", "Did you mean 'warning'"),
        ("every_n_steps", "0", "whole number"),
        ("every_n_steps", "2.5", "whole number"),
        ("every_n_steps", "1,000", "'1,000' is not valid"),
        ("hang_timeout", "2min", "number above 0"),
        ("hang_timeout", "nan", "number above 0"),
    ],
)
def test_a_mistake_fails_at_once_naming_its_source(monkeypatch, name, text, cause):
    with pytest.raises(ValueError, match=f"^{name}.*{cause}"):
        guard.DDPGuardStrategy(**{name: text})
    monkeypatch.setenv(f"DDP_GUARD_{name.upper()}", text)
    with pytest.raises(ValueError, match=f"^DDP_GUARD_{name.upper()}.*{cause}"):
        guard.DDPGuard()


def test_a_misspelt_switch_is_not_taken_for_either_answer(monkeypatch):
    monkeypatch.setenv("DDP_GUARD", "ture")
    with pytest.raises(ValueError, match=r"DDP_GUARD='ture'.*Did you mean 'true'"):
        autoload.callbacks()


def test_a_misspelt_argument_fails_before_any_rank_starts():
    with pytest.raises(TypeError, match="Did you mean 'fail_on'"):
        guard.DDPGuardStrategy(failon="warning")
