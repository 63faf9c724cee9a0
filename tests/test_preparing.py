"""Cutting, merging, filtering, splitting and describing a log."""

import numpy as np
import pytest

import fastrec
from fastrec import Sessions
from fastrec.data import cut_sessions, drop_rare, merge_repeats, simulate_shop


def timed(**sessions):
    log = Sessions.from_lists({name: [x for x, _ in own] for name, own in sessions.items()})
    log.times = np.array([t * 60 * 10**9 for own in sessions.values() for _, t in own])
    return log


def test_sessions_are_cut_at_longer_gaps_only():
    log = cut_sessions(timed(u=[("a", 0), ("b", 30), ("c", 61)], v=[("a", 61)]), "30min")
    assert log.to_dict() == {"u#1": ["a", "b"], "u#2": ["c"], "v#1": ["a"]}
    with pytest.raises(ValueError, match="timestamps"):
        cut_sessions(Sessions.from_lists([["a"]]), "1h")


def test_only_immediate_repeats_merge():
    log = merge_repeats(Sessions.from_lists([list("aaaba"), list("ab")]))
    assert log.to_dict() == {0: list("aba"), 1: list("ab")}
    assert log.report == ("merged 2 immediate repeats",)


def test_dropping_goes_on_until_nothing_is_rare():
    log = Sessions.from_lists([list("ab"), list("ab"), list("cx"), list("ca")])
    assert drop_rare(log, 2, 2).to_dict() == {0: list("ab"), 1: list("ab")}
    with pytest.raises(ValueError, match="nothing is left"):
        drop_rare(log, 9)


def test_nothing_of_the_test_period_reaches_training():
    log = simulate_shop(800, 100)
    other = Sessions(log.items.copy(), log.offsets, log.vocabulary, times=log.times)
    other.items[log.times > log.times.max() - 7 * 86_400 * 10**9] = log.item_counts().argmin()
    steps = {"gap": "1min", "merge": False, "min_item_count": 25, "min_length": 2}
    (first, test), (second, _) = (fastrec.prepare(x, "7d", **steps) for x in (log, other))
    assert first.checksum() == second.checksum()
    result = fastrec.fit("pop", first).evaluate(test)
    lacking = first.vocabulary.find(test.vocabulary.ids)[test.items] < 0
    assert result["unknown_targets"] == (lacking & test.is_target()).sum() > 0


def test_a_share_is_the_newest_events_or_the_last_sessions():
    log = simulate_shop(500)
    train, test = fastrec.prepare(log, 0.2)
    assert train.events == pytest.approx(0.8 * log.events, abs=2)
    assert train.times.max() < test.times[test.is_target()].min()
    parts = fastrec.prepare(Sessions.from_lists([list("ab")] * 10), "0.2")
    assert [list(x.to_dict()) for x in parts] == [list(range(8)), [8, 9]]


def test_stats():
    log = timed(u=[("a", 0), ("a", 1), ("b", 2), ("a", 3)], v=[("a", 2880)], w=[("c", 5), ("a", 6)])
    expected = {"events": 7, "sessions": 3, "items": 3, "targets": 4, "max_length": 4, "days": 2}
    expected |= {"repeat_ratio": 0.5, "immediate_repeat_ratio": 0.25, "top_1_percent": 5 / 7}
    expected["gini"] = sum(abs(x - y) for x in (5, 1, 1) for y in (5, 1, 1)) / (2 * 3 * 7)
    found = fastrec.stats(log)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
