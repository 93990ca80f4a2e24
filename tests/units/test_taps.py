"""A tap contains its errors, comes off cleanly, and counts its time."""

import copy
import itertools
import pickle

import pytest

from lightning_ddp_guard.core.errors import Unavailable
from lightning_ddp_guard.taps import tap
from lightning_ddp_guard.taps.tap import Account, Meter, Taps


class Counter:
    calls = 0

    def add(self, amount):
        self.calls += 1
        return 1 / amount


@pytest.fixture
def errors():
    return []


@pytest.fixture
def taps(errors):
    taps = Taps(Account(Meter(), errors.append))
    yield taps
    taps.remove()


def broken(*_):
    raise KeyError


@pytest.mark.parametrize(
    ("place", "act"),
    [("before", broken), ("after", broken), ("around", broken), ("around", lambda call, x: broken(call(x)))],
)
def test_the_jobs_call_is_made_once_whatever_the_tap_does(taps, errors, place, act):
    getattr(taps, place)(counter := Counter(), "add", act)
    assert (counter.add(4), counter.calls) == (0.25, 1) and [type(error) for error in errors] == [KeyError]


def test_the_jobs_own_error_is_not_the_taps(taps, errors):
    taps.around(counter := Counter(), "add", lambda call, amount: call(amount))
    with pytest.raises(ZeroDivisionError):
        counter.add(0)
    assert errors == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("on_the_class", [False, True])
def test_taps_come_off_in_any_order(taps, order, on_the_class):
    counter, heard, sets = Counter(), [], [taps.nested() for _ in range(3)]
    owner = Counter if on_the_class else counter
    before = vars(owner).get("add")
    for number, each in enumerate(sets):
        each.before(owner, "add", lambda *_, number=number: heard.append(number))
    for done, number in enumerate(order, 1):
        sets[number].remove()
        heard.clear()
        counter.add(1)
        assert sorted(heard) == sorted(order[done:])
    assert vars(owner).get("add") is before


def test_a_later_patch_by_someone_else_stays(taps):
    heard = []
    taps.before(counter := Counter(), "add", heard.append)
    ours = counter.add
    counter.add = lambda amount: 2 * ours(amount)
    taps.remove()
    assert counter.add(4) == 0.5 and heard == []


def test_copies_hold_nothing_of_a_tap(taps):
    taps.before(counter := Counter(), "add", broken)
    assert b"ddp_guard" not in pickle.dumps(counter)
    twin = copy.deepcopy(counter)
    assert (twin.add(2), twin.calls, counter.calls) == (0.5, 1, 0)


def test_a_missing_name_is_unavailable(taps):
    with pytest.raises(Unavailable, match=r"Counter\.subtract is not in this version"):
        taps.before(Counter(), "subtract", print)


def test_only_the_taps_own_time_counts(taps, monkeypatch):
    clock = []
    monkeypatch.setattr(tap, "perf_counter", lambda: sum(clock))
    counter = Counter()
    counter.add = clock.append
    taps.around(counter, "add", lambda call, seconds: (clock.append(1), call(seconds), clock.append(2)))
    counter.add(100)
    assert taps.account.meter.spent == 3
