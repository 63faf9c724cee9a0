"""Sessions, splits and the batch builder."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrec import _C, Sessions
from fastrec.data import Batches, Vocabulary, simulate_shop

logs = st.lists(st.lists(st.integers(0, 5), max_size=30), max_size=12)


@given(logs, st.integers(1, 20), st.integers(1, 8), st.none() | st.integers(0), st.booleans())
def test_every_prefix_comes_once_with_its_history(sessions, batch_size, window, seed, split):
    log = Sessions.from_lists(sessions)
    ids, found = log.vocabulary.ids, []
    for batch in Batches(log, batch_size, window=window, seed=seed, split=split):
        starts = batch.offsets.tolist()
        assert starts[-1] == len(batch.items)
        for start, stop, history, target, repeat in zip(
            *(x.tolist() for x in batch[2:7]), strict=True
        ):
            seen = batch.items[start:stop].tolist()
            assert history == seen + [-1] * (len(history) - len(seen))
            assert repeat == (target in seen)
            assert not any(start < boundary < stop for boundary in starts)
            found.append((*(ids[item] for item in seen), ids[target]))
    expected = [tuple(s[max(t - window, 0) : t + 1]) for s in sessions for t in range(1, len(s))]
    assert Counter(found) == Counter(expected)
    assert seed is not None or found == expected


def test_batches_are_even_and_follow_the_seed():
    log = simulate_shop(3000, 100)

    def targets(seed):
        return [batch.target.tolist() for batch in Batches(log, 256, seed=seed)]

    sizes = np.array([len(batch) for batch in targets(1)])
    assert abs(sizes.mean() - 256) < 16
    assert 100 < sizes.min() <= sizes.max() < 256 + log.lengths.max()
    assert targets(1) == targets(1) != targets(2)


def test_a_long_session_is_cut_into_bounded_pieces():
    batches = list(Batches(Sessions.from_lists([range(10_001)]), 1000, window=50))
    assert [len(batch.target) for batch in batches] == [1000] * 10
    assert max(len(batch.items) for batch in batches) == 1049


def test_long_histories_with_few_targets_make_bounded_batches():
    test = Sessions.from_lists([range(1000)] * 100).leave_last_out()[1]
    assert [len(batch.target) for batch in Batches(test, split=False)] == [32, 32, 32, 4]


def test_views_give_the_same_batches_as_copies():
    records = np.zeros(6, [("item", np.int32), ("other", np.float64)])
    records["item"] = [0, 1, 2, 2, 1, 1]
    for view in (records["item"], records["item"].copy()[::-1], records["item"].astype(">i8")):
        assert (
            Batches(Sessions(view, [0, 6], Vocabulary("abc")))[0].target.tolist()
            == view[1:].tolist()
        )


@pytest.mark.parametrize(
    ("items", "offsets", "cause"),
    [
        ([0.0, 1.5], [0, 2], "items"),
        ([0, 2**32], [0, 2], "items"),
        ([0, 3], [0, 2], "items"),
        ([0, 1], [0, 3], "offsets"),
    ],
)
def test_lossy_or_invalid_arrays_are_refused(items, offsets, cause):
    with pytest.raises((TypeError, ValueError, IndexError), match=cause):
        Sessions(items, offsets, Vocabulary("abc"))


def test_the_extension_checks_for_itself():
    items, first = np.arange(4, dtype=np.int32), np.ones(1, np.int64)
    with pytest.raises(TypeError, match="items"):
        _C.Batcher(items[::-1], np.array([0, 4]), first, 2, 2, True, None)
    with pytest.raises(ValueError, match="offsets"):
        _C.Batcher(items, np.array([0, 5]), first, 2, 2, True, None)
    with pytest.raises(IndexError):
        _C.Batcher(items, np.array([0, 4]), first, 9, 2, True, None)[1]


def test_ids_are_found_by_value_then_by_spelling():
    vocabulary = Vocabulary([7, "7", "007", 12, "13"])
    assert vocabulary.find([7, "7", "007", "12", np.int64(13), "012"]).tolist() == [
        0,
        1,
        2,
        3,
        4,
        -1,
    ]


@pytest.mark.parametrize("sessions", [["ab"], [1, 2], [[1.5]], [[None]]])
def test_from_lists_refuses_what_is_not_lists_of_ids(sessions):
    with pytest.raises(TypeError, match="id"):
        Sessions.from_lists(sessions)


def test_split_by_time_keeps_the_future_out_of_train():
    days = np.array([0, 1, 2, 8, 9, 9, 10]) * 86_400 * 10**9
    log = Sessions([0, 1, 0, 1, 2, 3, 0], [0, 2, 5, 7], Vocabulary("abcd"), times=days)
    train, test = log.split_by_time("7d")
    assert train.to_dict() == {0: ["a", "b"], 1: ["a"]}
    assert train.vocabulary.ids == ["a", "b"]
    assert test.to_dict() == {1: ["a", "b", "c"], 2: ["d", "a"]}
    assert log.split_by_time("36h")[1].is_target().tolist() == [False, False, True, False, True]
    for period in ("11d", "7", "a week"):
        with pytest.raises(ValueError, match="period"):
            log.split_by_time(period)
    with pytest.raises(ValueError, match="no timestamps"):
        Sessions.from_lists([[1, 2]]).split_by_time("7d")


def test_leave_last_out():
    train, test = Sessions.from_lists({"x": [1, 2, 3], "y": [4], "z": []}).leave_last_out()
    assert train.to_dict() == {"x": [1, 2], "y": [4]}
    assert test.to_dict() == {"x": [1, 2, 3]}
    assert (train.targets, test.targets) == (1, 1)


def test_the_simulated_shop_is_seeded_and_repeats():
    shop = simulate_shop(2000, seed=3)
    assert shop.to_dict() == simulate_shop(2000, seed=3).to_dict() != simulate_shop(2000).to_dict()
    assert 0.25 < shop.is_repeat().sum() / shop.targets < 0.45
