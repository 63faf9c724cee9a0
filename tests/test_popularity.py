"""Popularity dynamics, against a direct float64 statement."""

import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrec import Sessions
from fastrec.data import PopularityDynamics, Vocabulary, popularity
from fastrec.data.moments import NO_TIME, moment

SECOND, ITEMS = 10**9, 7
SMALL = {"period": "10s", "coarse": 3, "coarse_history": 3, "fine_history": 2}
events = st.lists(st.tuples(st.integers(0, ITEMS - 1), st.integers(-50, 250)), min_size=1)


def log_of(pairs, catalog=ITEMS):
    items, times = np.array(pairs).T
    return Sessions(items, [0, len(items)], Vocabulary(range(catalog)), times=times * SECOND)


def everything(dynamics, until=400):
    times = np.arange(-60, until, 9) * SECOND
    return dynamics.encode(np.tile(np.arange(ITEMS), (len(times), 1)), times)


def defined(pairs, time, discount):
    """[items, 3 + 2] percentiles."""
    columns = []
    for length, factor, back in ((30, discount, 3), (10, 0, 2)):
        for period in range(time // length - back, time // length):
            values = np.zeros(ITEMS)
            for item, when in pairs:
                if when // length <= period:
                    values[item] += factor ** (period - when // length)
            live = values[values > 0]
            ranks = [(live < x).sum() + ((live == x).sum() + 1) / 2 for x in values]
            columns.append(100 * np.array(ranks) * (values > 0) / max(len(live), 1))
    return np.stack(columns, 1)


def spread(percentile, bins):
    return np.maximum(0, 1 - abs(np.arange(bins) - percentile * (bins - 1) / 100)) * (
        percentile > 0
    )


@given(events, st.integers(-60, 400), st.sampled_from([0.5, 0.25, 1]))
def test_percentiles_and_their_encoding(pairs, time, discount):
    dynamics, expected = (
        PopularityDynamics(log_of(pairs), discount=discount, **SMALL),
        defined(pairs, time, discount),
    )
    asked = np.arange(ITEMS), np.full(ITEMS, time * SECOND)
    np.testing.assert_allclose(dynamics.percentiles(*asked), expected, atol=1e-3)
    encoded = [np.concatenate([*map(spread, row, [11, 11, 11, 6, 6])]) for row in expected]
    np.testing.assert_allclose(dynamics.encode(*asked), encoded, atol=1e-4)
    assert not dynamics.encode([-1], [time * SECOND]).any()


@given(events, events, st.integers(0, 20))
def test_no_feature_sees_its_own_period_or_a_later_one(pairs, others, period):
    past = [(0, -50), *(x for x in pairs if x[1] < 10 * period)]
    future = [(item, 10 * period + abs(time)) for item, time in others]
    one, other = (PopularityDynamics(log_of(x), **SMALL) for x in (past, past + future))
    np.testing.assert_array_equal(
        everything(one, 10 * period + 10), everything(other, 10 * period + 10)
    )


@given(st.lists(events, min_size=2, max_size=5), st.booleans(), st.sampled_from([0.5, 0.8]))
def test_updates_and_packing_equal_a_rebuild(parts, in_order, discount):
    pairs, options = [x for part in parts for x in part], SMALL | {"discount": discount}
    pairs = sorted(pairs, key=lambda x: x[1]) if in_order else pairs
    first, *later = np.split(np.array(pairs), np.cumsum([len(x) for x in parts])[:-1])
    dynamics = PopularityDynamics(log_of(first, first[:, 0].max() + 1), **options)
    for part in later:
        dynamics.update(part[:, 0], part[:, 1] * SECOND)
    dynamics.update([], [], ITEMS)
    rebuilt, unpacked = (PopularityDynamics(log_of(x), **options) for x in (pairs, [(0, 0)]))
    unpacked.unpack(dynamics.packed())
    for other in (dynamics, unpacked):
        np.testing.assert_array_equal(everything(other), everything(rebuilt))
        assert other.end == rebuilt.end


@pytest.mark.parametrize(("days", "period"), [(7, 900), (3650, 7 * 86400)])
def test_the_default_period_follows_the_log_but_not_a_stray_time(days, period):
    times = 1_700_000_000 + np.linspace(0, days * 86400, 20_000).astype(int)
    dynamics = PopularityDynamics(log_of([(0, 0), *zip(times % ITEMS, times, strict=True)]))
    assert dynamics.period == period * SECOND
    assert dynamics.nbytes < 100_000


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: PopularityDynamics(Sessions.from_lists([[1, 2]])), "timestamps"),
        (lambda x: PopularityDynamics(log_of([(0, 0)]), period="0s"), "period"),
        (lambda x: PopularityDynamics(log_of([(0, 0)]), discount=0), "discount"),
        (lambda x: x.encode([ITEMS], [0]), "items must lie"),
        (lambda x: x.encode([0], [0.5]), "times"),
        (lambda x: x.encode([0, 1], [0]), "times"),
        (lambda x: x.update([-1], [0]), "items"),
        (lambda x: x.update([0] * 99, np.arange(99) * 10 * SECOND), "longer period"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(monkeypatch, call, cause):
    monkeypatch.setattr(popularity, "MOST_BYTES", 1000)
    dynamics = PopularityDynamics(log_of([(0, 0), (1, 20)]), **SMALL)
    before = dynamics.packed()
    with pytest.raises((TypeError, ValueError, IndexError), match=cause):
        call(dynamics)
    np.testing.assert_array_equal(dynamics.packed(), before)


def test_every_spelling_of_a_time():
    day, seconds = datetime(2024, 3, 1), 1_709_251_200
    spellings = [day, day.replace(tzinfo=UTC), date(2024, 3, 1), np.datetime64("2024-03-01", "ns")]
    spellings += [datetime(2024, 3, 1, 2, tzinfo=timezone(timedelta(hours=2))), "2024-03-01T00:00Z"]
    spellings += [
        "20240301",
        20240301,
        "20240301000000",
        seconds,
        float(seconds),
        str(seconds),
        np.int64(seconds * SECOND),
    ]
    assert {moment("at", x) for x in [*spellings, seconds * 1000]} == {seconds * SECOND}
    assert {moment("at", x) for x in (None, np.nan, np.datetime64("NaT", "s"))} == {NO_TIME}
    for bad in ("soon", True, float("inf"), datetime(1, 1, 1)):
        with pytest.raises(ValueError, match="at holds"):
            moment("at", bad)


def test_it_runs_without_a_cache_and_leaves_the_threads_alone():
    code = (
        "import torch, numba.core.caching as c; torch.set_num_threads(3)\n"
        "c.CacheImpl._locator_classes = []\n"
        "from fastrec.data._percentiles import gap_ranks, np\n"
        "ranks = gap_ranks(np.array([0, 5, 6, 20, 21, 9, 9]), np.array([5, 2]))\n"
        "print(*ranks, torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0 1 1 3 1 0 1 3\n"
